"""Moves weights between devices in place, so that optimizers and callbacks keep the live ones."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from perfkit._torch.modules import moves_itself
from perfkit._torch.tensors import can_assign_data, swap_content
from perfkit.placement.assignment import Assignment

_placed_buffers = WeakIdKeyDictionary()


def move_weights(assignment: Assignment) -> None:
    """Moves parameters, gradients and buffers. A tied weight goes with the first module that holds it."""
    moved: dict[int, Tensor] = {}
    replaced = []  # Kept alive, so that no id comes up twice.
    # Outside inference mode, or the weights could never be trained again.
    with torch.inference_mode(False), torch.no_grad():
        for module, device in assignment.modules():
            for parameter in module.parameters(recurse=False):
                if id(parameter) not in moved:
                    moved[id(parameter)] = parameter
                    _move_parameter(parameter, device)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if id(buffer) not in moved:
                    moved[id(buffer)] = _moved_buffer(buffer, device)
                    replaced.append(buffer)
                setattr(module, name, moved[id(buffer)])
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        for module, device in assignment.undivided_modules():
            # Such a module, for example a metric, holds tensors that only its own `to` knows of.
            if moves_itself(module) and next(module.parameters(), None) is None:
                module.to(device)


def _moved_buffer(buffer: Tensor, device: torch.device) -> Tensor:
    """Moves a buffer: by copy at first, as `Module.to` does, then in place, as a callback may hold it."""
    if buffer in _placed_buffers and buffer.is_leaf and not buffer.is_inference():
        _move_parameter(buffer, device)
    else:
        buffer = buffer.to(device)
    _placed_buffers[buffer] = True
    return buffer


def _move_parameter(parameter: Tensor, device: torch.device) -> None:
    if parameter.device == device:
        return
    # Both copies come first, so that running out of memory loses nothing.
    data, gradient = parameter.data.to(device), None if parameter.grad is None else parameter.grad.to(device)
    parameter.grad = None
    if _is_plain(parameter) and _is_plain(data) and can_assign_data(parameter, data):
        parameter.data = data
    else:
        swap_content(parameter, data)
    parameter.grad = gradient


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
