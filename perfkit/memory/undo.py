"""Keeps what it takes to undo a real step, cheaply enough to do so at every step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.modules import REROUTED_CALL, buffers_of
from perfkit._torch.tensors import copy_each, version_of
from perfkit.core.rng import Randomness
from perfkit.core.snapshot import container_restorer, reachable
from perfkit.core.storages import dense, storages_of
from perfkit.memory.outer_state import OuterState
from perfkit.memory.raw_writes import RawWrites
from perfkit.microbatch.state import ModuleState
from perfkit.trainer import user_code

_SMALL_BYTES = 64 * 2**10
_MACHINERY = {*vars(nn.Module()), "_trainer", "_fabric_optimizers", "_metric_attributes", "_hparams"}
_MACHINERY |= {"_hparams_initial", "_param_requires_grad_state"}
_PLAIN = frozenset((type(None), bool, int, float, str, tuple, torch.dtype, torch.device))


class StepUndo:
    """Random state, buffers, the modules' attributes, the batch and the step's outer state, as at `mark`.

    It copies no weight. With `may_copy_more`, it copies a large tensor once a step has been seen to write it.
    """

    def __init__(self, module: Any, outer: OuterState, device: torch.device, may_copy_more: bool) -> None:
        self._may_copy_more = may_copy_more
        self._module, self._outer, self._randomness = module, outer, Randomness(device)
        self._blends_weights = user_code.blends_weights(user_code.mentions(module.training_step, module))
        modules = dict(module.named_modules())
        self._buffer_tables = [table for inner in modules.values() if (table := buffers_of(inner))]
        # A library's layers keep only caches in their attributes.
        self._own = {
            name: inner
            for name, inner in modules.items()
            if not type(inner).__module__.startswith(("torch.", "transformers."))
        }
        self._kinds: dict[str, tuple[tuple[type, ...], bool]] = {}
        self._weights = list(module.parameters())
        self._written: set[int] = set()  # the places, among the large tensors, of those that steps write
        self._copied: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._state: ModuleState | None = None
        self._steps = 0

    def mark(self, batch: Any) -> None:
        self.close()
        self._random_state = self._randomness.of_all()
        in_batch = reachable([batch])
        self._restorers: list[Callable[[], Any]] = self._outer.restorers()
        self._restorers += [container_restorer(item) for item in in_batch if isinstance(item, list | dict)]
        stateful = {name: inner for name, inner in self._own.items() if not self._is_plain(name, inner)}
        tables = [*self._buffer_tables, *(vars(m) for name, m in self._own.items() if name not in stateful)]
        self._tables = [(table, table.copy()) for table in tables if isinstance(table, dict)]
        self._state = ModuleState(stateful, None, restorable=True, with_buffers=False)
        small, large = _split_by_size(self._buffer_tables)
        self._large = [
            *large,
            *(item for item in in_batch if isinstance(item, Tensor) and not item.is_inference()),
        ]
        uncopied = (self._large, [] if self._blends_weights else self._weights)
        self._raw = RawWrites(lambda: itertools.chain(*uncopied))
        self._versions = list(map(version_of, self._large))
        self._weight_versions = sum(map(version_of, self._weights))
        self._trains = (
            None if self._module.automatic_optimization else [w.requires_grad for w in self._weights]
        )
        self._copy([*small, *(t for at, t in enumerate(self._large) if at in self._written)])

    def _is_plain(self, name: str, module: nn.Module) -> bool:
        """Whether its attributes are all numbers and the like, so that a copy of their table will do."""
        kinds = tuple(map(type, vars(module).values()))
        known = self._kinds.get(name)
        if known is None or known[0] != kinds:
            own = (value for key, value in vars(module).items() if key not in _MACHINERY)
            known = self._kinds[name] = kinds, all(type(value) in _PLAIN for value in own)
        return known[1]

    def _copy(self, tensors: list[Tensor]) -> None:
        if len(tensors) != len(self._copied) or any(
            one is not other or one.shape != copy.shape or one.device != copy.device
            for one, other, copy in zip(tensors, self._copied, self._copies, strict=True)
        ):
            self._copied, self._copies = tensors, [tensor.detach().clone() for tensor in tensors]
        elif tensors:
            with torch.no_grad():
                copy_each(self._copies, tensors)

    def why_not(self) -> str | None:
        """Returns why the step cannot be undone, or None."""
        raw = self._raw.written()
        has_moved = sum(map(version_of, self._weights)) != self._weight_versions
        if self._blends_weights or has_moved or not raw.isdisjoint(map(id, self._weights)):
            return "the step has changed weights"
        if self._outer.takes_from_an_iterator:
            return "the step may have taken an item from an iterator that the module does not hold"
        if self._now_written(raw) - self._written:
            return "the step has written its batch or a large buffer in place"
        return None

    def _now_written(self, raw: set[int]) -> set[int]:
        pairs = enumerate(zip(self._large, self._versions, strict=True))
        return {at for at, (tensor, version) in pairs if version_of(tensor) != version or id(tensor) in raw}

    def restore(self) -> None:
        assert self._state is not None
        self._state.rewind()
        for table, before in self._tables:
            for key in table.keys() - before.keys() - {REROUTED_CALL}:  # That one is the running tape's.
                del table[key]
            table.update(before)
        for restore in self._restorers:
            restore()
        for tensor, copy in zip(self._copied, self._copies, strict=True):
            tensor.data.copy_(copy) if tensor.shape == copy.shape else setattr(tensor, "data", copy.clone())
        for weight, trains in zip(self._weights, self._trains or (), strict=False):
            weight.requires_grad_(trains)
        self._randomness.set_all(self._random_state)

    def close(self) -> None:
        """Lets go of the step, which stands."""
        if self._state is not None:
            self._state.close()
            self._raw.close()
            self._steps += 1
            if (
                self._may_copy_more
            ):  # Comparing checksums waits for the device, so it is done ever less often.
                self._written |= self._now_written(
                    self._raw.written() if self._steps.bit_count() == 1 else set()
                )
            del self._raw
            if self._written:  # They may be the batch's.
                self._copied, self._copies = [], []
            self._state, self._restorers, self._tables, self._large = None, [], [], []


def bytes_to_undo(module: nn.Module) -> Counter[str]:
    """Returns what a `StepUndo` holds on each device, if it copies no more than it must."""
    found = Counter[str]()
    for buffer in _split_by_size(map(buffers_of, module.modules()))[0]:
        found[str(next(storages_of(buffer)).device)] += buffer.nbytes
    return found


def _split_by_size(tables: Iterable[dict[str, Any]]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the buffers to copy at every step, and the others. No version shows a write to statistics."""
    small, large = list[Tensor](), list[Tensor]()
    for name, buffer in (item for table in tables for item in table.items() if item[1] is not None):
        is_dense = not nn.parameter.is_lazy(buffer) and dense(buffer) is not None
        is_small = is_dense and (buffer.nbytes <= _SMALL_BYTES or name in ("running_mean", "running_var"))
        (small if is_small else large).append(buffer)
    return small, large
