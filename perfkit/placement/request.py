"""Checks the arguments of `PlacementStrategy`, as far as that is possible without the model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from perfkit.core.devices import CPU, accelerators, parse_device
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.plans import resolve_plan

DeviceName = str | int | torch.device
# LightningCLI tries these in order, and would make a path of anything.
PlacementSource = str | Mapping[str, DeviceName] | PlacementPlan | os.PathLike[str]


@dataclass(frozen=True)
class PlacementRequest:
    """The checked arguments of `PlacementStrategy`."""

    mapping: dict[str, torch.device] | None  # None asks for a search
    devices: list[torch.device] | None
    plan: PlacementPlan | None = None


def read_request(placement: PlacementSource, devices: Sequence[DeviceName] | int | None) -> PlacementRequest:
    listed = None if devices is None else _read_devices(devices)
    if isinstance(placement, str) and placement.strip().lower() == "auto":
        return PlacementRequest(None, listed)
    if isinstance(placement, Mapping):
        mapping = {
            name: _device(f"placement[{name!r}]", device, listed) for name, device in placement.items()
        }
        for name, device in mapping.items():
            if listed is not None and device not in listed:
                raise PerfkitError(
                    f"placement[{name!r}] is {device}, which is not among devices={list(map(str, listed))}. "
                    "Add it there, or leave `devices` out."
                )
        return PlacementRequest(mapping, listed)
    if not isinstance(placement, str | os.PathLike | PlacementPlan):
        raise PerfkitError(
            f'placement={placement!r:.80} is not a placement. Give "auto", a plan or its path, or a mapping '
            'such as {"": "cuda:0", "head": "cuda:1"}.'
        )
    return _from_plan(resolve_plan(placement, PlacementPlan), listed)


def _from_plan(plan: PlacementPlan, listed: list[torch.device] | None) -> PlacementRequest:
    """Returns the request for a saved plan. `devices=` replaces the plan's devices, position by position."""
    if plan.shards:
        raise PerfkitError(
            f"placement: the plan shards {next(iter(plan.shards))!r}, but a module needs one device. "
            "Search again with mutation_sharding_rate 0."
        )
    indices = {ROOT: next(iter(plan.placement.values()), 0)} | plan.placement
    if listed is not None:
        mapping = {name: _device(f"the plan's {name!r}", index, listed) for name, index in indices.items()}
    else:
        purpose = "placement (give devices=[...] to run the plan on other devices)"
        used = {index: parse_device(plan.devices[index], purpose) for index in sorted(set(indices.values()))}
        mapping = {name: used[index] for name, index in indices.items()}
    return PlacementRequest(mapping, listed, plan)


def _read_devices(devices: Any) -> list[torch.device]:
    present = accelerators() or [CPU]
    if type(devices) is int and 0 < devices <= len(present):
        return present[:devices]
    if isinstance(devices, str) or not isinstance(devices, Sequence) or not devices:
        raise PerfkitError(
            f"devices={devices!r} is neither a list of devices nor a count from 1 to {len(present)}. "
            f"Give a list, such as devices={list(map(str, present))}."
        )
    return [_device("devices", device, None) for device in devices]


def _device(purpose: str, device: Any, listed: list[torch.device] | None) -> torch.device:
    """Parses a device. A number is an index into `devices=`, or else into this machine's accelerators."""
    if isinstance(device, str) and re.fullmatch(r"[0-9]{1,9}", device.strip()):
        device = int(device)
    if type(device) is not int:
        return parse_device(device, purpose)
    among = listed or accelerators() or [CPU]
    if not 0 <= device < len(among):
        raise PerfkitError(
            f"{purpose}: there is no device {device} among {list(map(str, among))}, numbered from 0. "
            "Name one of them, or list more in `devices`."
        )
    return among[device]
