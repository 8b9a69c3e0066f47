"""Finds and reads the placements that `perfkit replay` times."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from perfkit.errors import PerfkitError
from perfkit.formats.files import format_of, read_json
from perfkit.formats.net import Devices
from perfkit.formats.placement_files import mapping_in
from perfkit.formats.placement_plan import PlacementPlan


@dataclass(frozen=True)
class Saved:
    path: Path
    label: str
    placement: dict[str, Devices]
    device_names: list[str] | None  # Only a plan has them.


def saved_placements(folder: Path, every: int, last_generation: int | None) -> list[Saved]:
    """In the order of their generations. Files that have none come last, under their names."""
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


def _read(path: Path, label: str) -> Saved:
    data = read_json(path)
    placement = mapping_in(data, str(path))
    if not placement:
        raise PerfkitError(f"{path}: it places no layer. Give each a device, or remove the file.")
    names = PlacementPlan.from_data(data, str(path)).devices if format_of(data) else None
    return Saved(path, label, placement, names)
