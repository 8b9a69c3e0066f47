"""Reads a placement from any of the files that hold one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, RootModel

from perfkit.errors import PerfkitError
from perfkit.formats.files import format_of, read_json, validate
from perfkit.formats.names import lineage, nearest_names
from perfkit.formats.net import Devices, Net
from perfkit.formats.placement_plan import PlacementPlan

_Mapping = RootModel[dict[str, NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)]]]


def read_placement(
    path: str | os.PathLike[str], layers: Sequence[str], device_count: int, *, of_net: bool
) -> dict[str, Devices]:
    """A device for each of `layers`, from a plan, a bare mapping or a net with `device` fields.

    The name of a block or a module stands for everything in it that is not named itself.
    """
    data, source, separator = read_json(path), str(path), "/" if of_net else "."
    given = mapping_in(data, source)
    lineages = {layer: lineage(layer, separator) for layer in layers}
    # A real model's plan also names modules that computed nothing, and so are in no graph.
    known = (
        {name for names in lineages.values() for name in names} if of_net or not format_of(data) else given
    )
    for name, devices in given.items():
        if name not in known:
            raise PerfkitError(
                f"{source}: there is no layer {name!r}. The nearest are {nearest_names(name, layers)}."
            )
        if (highest := max(devices) if isinstance(devices, list) else devices) >= device_count:
            raise PerfkitError(
                f"{source}: {name!r} is on device {highest}, and the device graph has devices 0 to "
                f"{device_count - 1}. Use one of those."
            )
    placement = {}
    for layer, names in lineages.items():
        named = next((name for name in names if name in given), None)
        if named is None:
            raise PerfkitError(f"{source}: the layer {layer!r} has no device. Give it one.")
        placement[layer] = given[named]
    return placement


def mapping_in(data: Any, source: str) -> dict[str, Devices]:
    if format_of(data):
        plan = PlacementPlan.from_data(data, source)
        return {**plan.placement, **plan.shards}
    if isinstance(data, dict) and isinstance(data.get("layers"), dict):
        return Net.from_data(data, source).placement()
    if isinstance(data, dict) and isinstance(data.get("placement"), dict):
        data = data["placement"]
    return validate(_Mapping, data, source).root
