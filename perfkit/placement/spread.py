"""A first placement, by the size of the weights alone, for when no step has been traced yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import nn

from perfkit.formats.placement_plan import ROOT
from perfkit.placement.assignment import layer_names, own_tensors


def weight_bytes(model: nn.Module) -> dict[str, int]:
    """Returns the size of each layer's weights. A tied weight counts only for the first layer that has it."""
    seen: set[int] = set()
    sizes = {}
    for name in layer_names(model):
        fresh = [tensor for tensor in own_tensors(model.get_submodule(name)) if id(tensor) not in seen]
        seen.update(map(id, fresh))
        sizes[name] = sum(tensor.nbytes for tensor in fresh if not nn.parameter.is_lazy(tensor))
    return sizes


def spread(model: nn.Module, room: Mapping[torch.device, float]) -> tuple[dict[str, torch.device], float]:
    """Divides the layers, in order, among the devices in proportion to their free memory.

    Returns the mapping, and the fraction of its free memory that the fullest device uses.
    """
    sizes, devices = weight_bytes(model), list(room)
    scale = sum(sizes.values()) / max(sum(room.values()), 1)
    ends = list(accumulate(room[device] * scale for device in devices))
    mapping, load = {ROOT: devices[0]}, Counter[torch.device]()
    holders: dict[int, torch.device] = {}
    at = 0
    for name, size in sizes.items():
        # A cut comes only before a layer with weights, which keeps an in-place activation with its input.
        while size and at + 1 < len(devices) and load.total() + size / 2 > ends[at]:
            at += 1
        weights = [id(weight) for weight in model.get_submodule(name).parameters(recurse=False)]
        mapping[name] = next((holders[weight] for weight in weights if weight in holders), devices[at])
        holders.update((weight, mapping[name]) for weight in weights if weight not in holders)
        load[mapping[name]] += size
    return mapping, max(load[device] / max(room[device], 1) for device in devices)
