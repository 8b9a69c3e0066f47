"""Reads placements from files: one for `perfkit simulate`, or a folder of them for `perfkit replay`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, RootModel

from perfkit.errors import PerfkitError
from perfkit.formats.files import format_of, read_json, validate
from perfkit.formats.names import lineage, nearest_names
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.placement.exprimo.net import Devices, Net

_Mapping = RootModel[dict[str, NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)]]]


def read_placement(
    path: str | os.PathLike[str], layers: Sequence[str], device_count: int, *, of_net: bool
) -> dict[str, Devices]:
    """Returns a device for each of `layers`, from a plan, a bare mapping or a net with `device` fields.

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
                f"{source}: {name!r} is on device {highest}, but the device graph has devices 0 to "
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


@dataclass(frozen=True)
class SavedPlacement:
    """One placement file, as `perfkit replay` reads it."""

    path: Path
    label: str
    placement: dict[str, Devices]
    device_names: list[str] | None  # Only a plan has them.


def saved_placements(folder: Path, every: int, last_generation: int | None) -> list[SavedPlacement]:
    """Returns a folder's placements in order of generation, followed by the other files by name."""
    folder = folder.expanduser()
    paths = (folder / "checkpoints").is_dir() and _json_files(folder / "checkpoints")
    generations = {path: _generation_of(path) for path in paths or _json_files(folder)}
    if not generations:
        raise PerfkitError(f"{folder} holds no .json file. Give a folder of saved placements.")
    numbered = sorted((number, path) for path, number in generations.items() if number is not None)
    named = sorted(path for path, number in generations.items() if number is None)
    if named and (every > 1 or last_generation is not None):
        raise PerfkitError(
            f"{named[0]}: --every and --last-generation need names such as gen_0005.json. "
            "Rename it, or leave them out."
        )
    chosen = [
        (f"{number:04}", path)
        for number, path in numbered
        if number % every == 0 and (last_generation is None or number <= last_generation)
    ]
    if not chosen and not named:
        raise PerfkitError(
            f"{folder}: --every and --last-generation leave none of the generations {numbered[0][0]} to "
            f"{numbered[-1][0]}. Change them."
        )
    return [_read(path, label) for label, path in (*chosen, *((path.stem, path) for path in named))]


def _json_files(folder: Path) -> list[Path]:
    try:
        return [p for p in folder.iterdir() if p.suffix.lower() == ".json" and not p.name.startswith(".")]
    except OSError as error:
        raise PerfkitError(f"{folder}: cannot be listed ({error.strerror}). Give a folder.") from None


def _generation_of(path: Path) -> int | None:
    match = re.fullmatch(r"(?:gen(?:eration)?[ _-]?)?([0-9]{1,18})", path.stem.strip().lower())
    return int(match[1]) if match else None


def _read(path: Path, label: str) -> SavedPlacement:
    data = read_json(path)
    placement = mapping_in(data, str(path))
    if not placement:
        raise PerfkitError(f"{path}: it places no layer. Give each layer a device, or remove the file.")
    names = PlacementPlan.from_data(data, str(path)).devices if format_of(data) else None
    return SavedPlacement(path, label, placement, names)
