"""Where each public name lives. Names load on first use, so `import perfkit` stays free of torch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

SHARED = {
    "ActivationCheckpointing": "perfkit.training.callbacks.activation_checkpointing",
    "BudgetError": "perfkit.errors",
    "CheckpointPlan": "perfkit.formats.checkpoint_plan",
    "PerfkitError": "perfkit.errors",
    "PlacementPlan": "perfkit.formats.placement_plan",
    "StepProfiler": "perfkit.training.callbacks.step_profiler",
    "load_plan": "perfkit.tracking.plans",
    "mlflow_logger": "perfkit.training.logger",
}
# A strategy class can serve only one Lightning package, so each package has a module of them.
STRATEGIES = ("PlacementStrategy",)


def homes(strategies_module: str) -> dict[str, str]:
    return SHARED | dict.fromkeys(STRATEGIES, strategies_module)


def load(name: str, homes: Mapping[str, str], asked_of: str) -> Any:
    if name not in homes:
        raise AttributeError(f"module {asked_of!r} has no attribute {name!r}")
    return getattr(import_module(homes[name]), name)
