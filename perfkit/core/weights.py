"""Moves optimizer state beside its weights, and checkpoints to the host."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from perfkit._torch.tensors import tree_map_only
from perfkit.core.storages import storages_of


def move_optimizer_state(optimizers: Iterable[Optimizer]) -> None:
    """Puts each parameter's state beside it. `step` stays on the CPU, where reading it stalls nothing."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = optimizer.state.get(parameter)
                if not isinstance(state, dict):
                    if state is not None:
                        optimizer.state[parameter] = _on(parameter.device, state)
                    continue
                for key, value in state.items():
                    if key != "step" or counts_on_device:
                        state[key] = _on(parameter.device, value)


def _on(device: torch.device, data: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), data)


def on_host(data: Any) -> Any:
    """Returns a checkpoint, or a part of one, with every tensor on the host. A tied weight is stored once."""
    copies: dict[tuple[Any, ...], Tensor] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor.cpu()
        storages = tuple(storages_of(tensor))
        key = storages or id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.cpu()
        return copies[key]

    return apply_to_collection(data, Tensor, copy_of, allow_frozen=True)
