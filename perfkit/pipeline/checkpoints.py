"""A pipeline's checkpoints are the plain model's, so they load under any split, or none."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from perfkit._torch.tensors import tree_map_only
from perfkit.core.optimizers import weights_of
from perfkit.core.weights import move_optimizer_state
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.trainer.saved_plans import SOURCE, read_entry, unless_unreadable

_KEY, _VERSION = "perfkit_pipeline", 1


class SavedSplit(NamedTuple):
    """What a checkpoint says of the pipeline that wrote it."""

    split: tuple[str, ...]
    microbatches: int | None


def entry_for(plan: PlacementPlan | None) -> dict[str, Any]:
    if plan is None or plan.split is None:
        return {}
    return {_KEY: {"version": _VERSION, "split": plan.split, "microbatches": plan.microbatches}}


def split_in(checkpoint: Mapping[str, Any]) -> SavedSplit | None:
    if _KEY in checkpoint:
        with unless_unreadable("PipelineStrategy"):
            entry = read_entry(checkpoint[_KEY], _VERSION)
            split, count = entry.get("split"), entry.get("microbatches")
            if not isinstance(split, list | tuple) or not all(isinstance(name, str) for name in split):
                raise PerfkitError(f"{SOURCE} is damaged: its split is not a list of module names.")
            return SavedSplit(tuple(split), count if type(count) is int and count > 1 else None)
    return None


def whole_state(state: dict[str, Any], group: Group, to_host: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Collective. On rank 0, an optimizer's `state_dict` with every rank's entries."""
    entries = state["state"]
    senders: dict[Any, int] = {}
    for rank, keys in enumerate(
        group.all_gather_object([key for key, entry in entries.items() if _is_real(entry)])
    ):
        senders = dict.fromkeys(keys, rank) | senders
    whole = {}
    for key in sorted(senders, key=lambda key: (isinstance(key, str), key)):
        if group.rank == 0:
            entry = entries[key] if senders[key] == 0 else group.receive(senders[key])
            whole[key] = tree_map_only(Tensor, Tensor.cpu if senders[key] == 0 else to_host, entry)
        elif group.rank == senders[key]:
            group.send(entries[key], 0)
    return state | {"state": whole} if group.rank == 0 else state


def _is_real(entry: Any) -> bool:
    values = entry.values() if isinstance(entry, dict) else [entry]
    return bool(values) and not any(hasattr(value, "remote_info") for value in values)


def load_own_state(optimizers: Sequence[Optimizer], states: Sequence[Any], own: list[Any] | None) -> None:
    """Of the parameters in `own`, or of all."""
    held = None if own is None else set(map(id, own))
    for optimizer, state in zip(optimizers, states, strict=False):
        parameters = weights_of(optimizer)
        keys = (key for group in state["param_groups"] for key in group["params"])
        others = {
            key for key, p in zip(keys, parameters, strict=False) if held is not None and id(p) not in held
        }
        # Copies, since the file is mapped and may be replaced.
        entries = {
            key: tree_map_only(Tensor, Tensor.clone, entry)
            for key, entry in state["state"].items()
            if key not in others
        }
        optimizer.load_state_dict(state | {"state": entries})
    move_optimizer_state(optimizers)


def mapped(path: Any, checkpoint_io: Any, weights_only: bool | None = False) -> dict[str, Any] | None:
    """A local file of Lightning's own is mapped, so that a rank reads only its part into memory.

    Before 2.6, Lightning gives no `weights_only`, and loads any object.
    """
    is_stock = type(checkpoint_io).__name__ == "TorchCheckpointIO"
    if not is_stock or not isinstance(path, str | os.PathLike) or not zipfile.is_zipfile(path):
        return None
    checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    large = ("state_dict", "optimizer_states")
    return {
        key: part if key in large else tree_map_only(Tensor, Tensor.clone, part)
        for key, part in checkpoint.items()
    }
