"""What holds the memory, counted while an error's traceback still keeps the failed step alive."""

from __future__ import annotations

import gc
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.step_profile import Holder, OutOfMemory
from perfkit.recompute.saved_tensors import kept_storages, nodes_under

KEPT = "kept for backward"
_LARGEST = 8
_MACHINERY = {*vars(nn.Module()), "_trainer", "_fabric", "_fabric_optimizers"}


class _Tally:
    """Adds up storages by holder. Each goes to the first holder that claims it."""

    def __init__(self) -> None:
        self.seen: dict[int, UntypedStorage] = {}
        self.held: dict[str, Counter[str]] = defaultdict(Counter)
        self.details: Counter[str] = Counter()

    def add(self, what: str, storages: Iterable[UntypedStorage], detail: str | None = None) -> None:
        for storage in storages:
            if id(storage) not in self.seen and storage.device.type != "meta":
                self.seen[id(storage)] = storage
                self.held[str(storage.device)][what] += storage.nbytes()
                if detail:
                    self.details[detail] += storage.nbytes()


def take_census(model: nn.Module, optimizers: Sequence[Optimizer], error: BaseException) -> OutOfMemory:
    """Returns what holds each device's memory, after an out-of-memory `error`."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = {id(module): path for path, module in model.named_modules()}
    running = [paths[id(names["self"])] for names in frames if id(names.get("self")) in paths]
    # Not `isinstance`, which wakes lazy and deprecated objects.
    tensors = [item for item in gc.get_objects() if issubclass(type(item), Tensor)]
    tally = _Tally()
    for what, held in (
        ("weights and buffers", [*model.parameters(), *model.buffers()]),
        ("gradients", [p.grad for p in model.parameters() if p.is_leaf and p.grad is not None]),
        ("optimizer state", tensors_in([optimizer.state for optimizer in optimizers])),
        ("the batch", tensors_in([names.get("batch") for names in frames])),
    ):
        tally.add(what, distinct_storages(held))
    for path, module in model.named_modules():
        for name in vars(module).keys() - _MACHINERY:
            detail = f"in the attribute {path or 'self'}.{name}"
            tally.add("the model's attributes", distinct_storages(tensors_in(vars(module)[name])), detail)
    _add_graphs(tally, model, tensors)
    for tensor in tensors:
        if storages := [s for s in distinct_storages([tensor]) if id(s) not in tally.seen]:
            shape = "nested" if tensor.is_nested else list(tensor.shape)
            detail = f"in {str(tensor.dtype).removeprefix('torch.')} tensors of shape {shape}"
            tally.add("other tensors", storages, detail)
    for device, counts in tally.held.items():
        if device.startswith("cuda"):
            counts.update(_beyond_tensors(device, counts.total()))
    return OutOfMemory(
        error=str(error).strip().partition("\n")[0][:500] or type(error).__name__,
        module=running[-1] if running else None,
        held={device: _holders(counts) for device, counts in tally.held.items() if counts.total()},
        largest=_holders(tally.details)[:_LARGEST],
    )


def _add_graphs(tally: _Tally, model: nn.Module, tensors: list[Tensor]) -> None:
    """Adds what autograd keeps. Each node goes to the last module with weights that had run by then."""
    owners = {id(weight): name.rpartition(".")[0] for name, weight in model.named_parameters()}
    nodes, latest = nodes_under(tensors), ""
    modules: dict[Any, str] = {}
    for node in nodes:
        for source, _ in node.next_functions:
            latest = owners.get(id(getattr(source, "variable", None)), latest)
        modules[node] = latest
    for node, storage in kept_storages(nodes, list(tally.seen.values())):
        tally.add(KEPT, [storage], f"{KEPT} in or after {modules[node] or 'the first op'}")


def _beyond_tensors(device: str, in_tensors: int) -> dict[str, int]:
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    return {
        "workspaces and buckets": max(0, allocated - in_tensors),
        "the allocator's unused cache": reserved - allocated,
        "CUDA itself and other processes": max(0, total - free - reserved),
    }


def _holders(counts: Counter[str]) -> list[Holder]:
    return [Holder(what=what, nbytes=nbytes) for what, nbytes in counts.most_common() if nbytes]
