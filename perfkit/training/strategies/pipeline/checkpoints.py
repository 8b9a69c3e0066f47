"""A pipeline's checkpoints are the plain model's, so they load under any split, or none."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from perfkit._torch.tensors import tree_map_only
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.runtime.pipeline.wire import Wire
from perfkit.runtime.placement.weights import move_optimizer_state

_KEY, _VERSION = "perfkit_pipeline", 1


def note_of(plan: PlacementPlan | None) -> dict[str, Any]:
    return {} if plan is None or plan.split is None else {_KEY: {"version": _VERSION, "split": plan.split}}


def split_in(checkpoint: Mapping[str, Any]) -> tuple[str, ...] | None:
    note = checkpoint.get(_KEY, {})
    return tuple(note["split"]) if note.get("version") == _VERSION else None


def on_host(state: dict[str, Any]) -> dict[str, Any]:
    """A tied weight is stored once."""
    copies: dict[tuple[Any, ...], Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and not value.is_cpu:
            key = value.data_ptr(), value.shape, value.stride(), value.dtype
            state[name] = copies[key] = copies[key] if key in copies else value.cpu()
    return state


def whole_state(state: dict[str, Any], wire: Wire, to_host: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Collective. On rank 0, an optimizer's `state_dict` with every rank's entries."""
    entries = state["state"]
    senders: dict[Any, int] = {}
    for rank, keys in enumerate(wire.everyones([key for key, entry in entries.items() if _is_real(entry)])):
        senders = dict.fromkeys(keys, rank) | senders
    whole = {}
    for key in sorted(senders, key=lambda key: (isinstance(key, str), key)):
        if wire.rank == 0:
            entry = entries[key] if senders[key] == 0 else wire.receive(senders[key])
            whole[key] = tree_map_only(Tensor, Tensor.cpu if senders[key] == 0 else to_host, entry)
        elif wire.rank == senders[key]:
            wire.send(entries[key], 0)
    return state | {"state": whole} if wire.rank == 0 else state


def _is_real(entry: Any) -> bool:
    values = entry.values() if isinstance(entry, dict) else [entry]
    return bool(values) and not any(hasattr(value, "absence") for value in values)


def load_own_state(optimizers: Sequence[Optimizer], states: Sequence[Any], own: list[Any] | None) -> None:
    """Of the parameters in `own`, or of all."""
    held = None if own is None else set(map(id, own))
    for optimizer, state in zip(optimizers, states, strict=False):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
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
