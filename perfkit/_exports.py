"""Where each public name lives. Names load on first use, so `import perfkit` stays free of torch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

SHARED = {
    "ActivationCheckpointing": "perfkit.training.callbacks.activation_checkpointing",
    "BenchmarkReport": "perfkit.report.bench_report",
    "BenchmarkResult": "perfkit.measure.benchmark",
    "BudgetError": "perfkit.errors",
    "CheckpointPlan": "perfkit.formats.checkpoint_plan",
    "ParallelPlan": "perfkit.formats.parallel_plan",
    "PerfkitError": "perfkit.errors",
    "PlacementPlan": "perfkit.formats.placement_plan",
    "PlacementTuner": "perfkit.training.callbacks.placement_tuner",
    "StepProfiler": "perfkit.training.callbacks.step_profiler",
    "benchmark": "perfkit.measure.benchmark",
    "load_plan": "perfkit.tracking.plans",
    "mlflow_logger": "perfkit.training.logger",
}
# A strategy class can serve only one Lightning package, so each of these folders has a module for each.
STRATEGIES = {
    "LayerParallelStrategy": "perfkit.training.strategies.layer_parallel",
    "PipelineStrategy": "perfkit.training.strategies.pipeline",
    "PlacementStrategy": "perfkit.training.strategies",
}


def homes(package: str) -> dict[str, str]:
    return SHARED | {name: f"{folder}.for_{package}" for name, folder in STRATEGIES.items()}


def load(name: str, homes: Mapping[str, str], asked_of: str) -> Any:
    if name not in homes:
        raise AttributeError(f"module {asked_of!r} has no attribute {name!r}")
    return getattr(import_module(homes[name]), name)
