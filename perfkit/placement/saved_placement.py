"""Keeps a search's placement in Lightning's checkpoints, so that a resumed fit need not search again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.measure.device_probe import room_on
from perfkit.trainer.protocols import memory_policy
from perfkit.trainer.saved_plans import read_entry, read_plan, unless_unreadable

CHECKPOINT_KEY = "perfkit_placement"


def entry_for(plan: PlacementPlan, trainer: Any) -> dict[str, Any]:
    return {CHECKPOINT_KEY: {"plan": plan.model_dump_json(), "settings": _settings(trainer)}}


def plan_in(checkpoint: Mapping[str, Any], trainer: Any, devices: list[torch.device]) -> PlacementPlan | None:
    """Returns the saved plan if it was made for this model, these settings and devices, and still fits."""
    if CHECKPOINT_KEY in checkpoint:
        with unless_unreadable("PlacementStrategy"):
            entry = read_entry(checkpoint[CHECKPOINT_KEY])
            plan = read_plan(PlacementPlan, entry.get("plan"))
            if entry.get("settings") == _settings(trainer) and _suits(plan, trainer, devices):
                return plan
    return None


def _suits(plan: PlacementPlan, trainer: Any, devices: list[torch.device]) -> bool:
    modules = {name for name, _ in trainer.lightning_module.named_modules(remove_duplicate=False)}
    if plan.devices != [str(device) for device in devices] or not {ROOT} <= plan.placement.keys() <= modules:
        return False
    peaks = zip(devices, plan.predicted_peak_bytes or (), strict=False)
    return all(peak <= room_on(device) for device, peak in peaks if peak)


def _settings(trainer: Any) -> dict[str, object]:
    """Returns what else a step's memory depends on."""
    policy = memory_policy(trainer)
    return {"precision": trainer.precision, **(policy.limits.params if policy else {})}
