"""Where each public name lives. Names load on first use, so `import perfkit` stays free of torch."""

from __future__ import annotations

from importlib import import_module
from pkgutil import resolve_name
from typing import Any

_HOMES = {
    "ActivationCheckpointing": "perfkit.memory.activation_checkpointing",
    "BenchmarkReport": "perfkit.bench.report",
    "BenchmarkResult": "perfkit.formats.bench_results",
    "BudgetError": "perfkit.errors",
    "CheckpointPlan": "perfkit.formats.checkpoint_plan",
    "MemoryBudget": "perfkit.memory.memory_budget",
    "MemoryPlan": "perfkit.formats.memory_plan",
    "ParallelPlan": "perfkit.formats.parallel_plan",
    "PerfkitError": "perfkit.errors",
    "PerfkitWarning": "perfkit.errors",
    "PlacementPlan": "perfkit.formats.placement_plan",
    "PlacementTuner": "perfkit.tuning.placement_tuner",
    "StepProfiler": "perfkit.profiler.step_profiler",
    "benchmark": "perfkit.bench.benchmark",
    "compare": "perfkit.comparison.selection",
    "load_plan": "perfkit.plans",
    "mlflow_logger": "perfkit.trainer.logger",
}
_STRATEGIES = {  # each with its mixin, and the Lightning strategy that it extends
    "LayerParallelStrategy": ("perfkit.layer_parallel.strategy", "LayerParallelMixin", "DDPStrategy"),
    "PipelineStrategy": ("perfkit.pipeline.strategy", "PipelineMixin", "DDPStrategy"),
    "PlacementStrategy": ("perfkit.placement.strategy", "PlacementMixin", "SingleDeviceStrategy"),
}
_PICTURES = {  # what draws each kind of plan
    "CheckpointPlan": "perfkit.memory.picture:checkpoint_picture",
    "MemoryPlan": "perfkit.memory.budget_picture:budget_picture",
    "ParallelPlan": "perfkit.layer_parallel.picture:parallel_svg",
    "PlacementPlan": "perfkit.report.placement_picture:placement_svg",
}
NAMES = sorted(_HOMES.keys() | _STRATEGIES.keys())


def load(name: str, namespace: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name not in _STRATEGIES:
        raise AttributeError(f"module {namespace!r} has no attribute {name!r}")
    module, mixin, base = _STRATEGIES[name]
    classes = import_module("perfkit.trainer.strategy_classes")
    return classes.strategy_class(namespace, name, getattr(import_module(module), mixin), base)


def html_of(document: object) -> str:
    """Draws a document for a notebook. It is plain data, which cannot import the features above it."""
    picture = _PICTURES.get(type(document).__name__)
    return resolve_name("perfkit.report.documents:document_html")(document, picture and resolve_name(picture))
