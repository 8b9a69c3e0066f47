"""The placement that a search found, in Lightning's checkpoints, so that a resumed fit needs no search."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.files import parse_json
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.measure.device_probe import room_on
from perfkit.training.callbacks.activation_checkpointing import ActivationCheckpointing

CHECKPOINT_KEY = "perfkit_placement"


def note_of(plan: PlacementPlan, trainer: Any) -> dict[str, Any]:
    return {CHECKPOINT_KEY: {"plan": plan.model_dump_json(), "settings": _settings(trainer)}}


def plan_in(checkpoint: Mapping[str, Any], trainer: Any, devices: list[torch.device]) -> PlacementPlan | None:
    """None unless it was made for this model, these settings and these devices, and still fits them."""
    note, source = checkpoint.get(CHECKPOINT_KEY), "The checkpoint's placement"
    if not isinstance(note, dict):
        return None
    try:
        plan = PlacementPlan.from_data(parse_json(str(note.get("plan")).encode(), source), source)
    except PerfkitError as error:
        warnings.warn(f"PlacementStrategy searches again. {error}", PerfkitWarning, stacklevel=2)
        return None
    modules = {name for name, _ in trainer.lightning_module.named_modules(remove_duplicate=False)}
    suits = (
        note.get("settings") == _settings(trainer)
        and plan.devices == [str(device) for device in devices]
        and {ROOT} <= plan.placement.keys() <= modules
    )
    peaks = zip(devices, plan.predicted_peak_bytes or (), strict=False)
    return plan if suits and all(peak <= room_on(device) for device, peak in peaks if peak) else None


def _settings(trainer: Any) -> dict[str, object]:
    """What else a step's memory depends on."""
    settings: dict[str, object] = {"precision": trainer.precision}
    for callback in trainer.callbacks:
        if isinstance(callback, ActivationCheckpointing):
            settings |= callback._budget.params()
    return settings
