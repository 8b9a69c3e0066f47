"""perfkit's public names again, for users of `lightning.pytorch`."""

from __future__ import annotations

import typing as _typing

from perfkit import _exports

if _typing.TYPE_CHECKING:
    from perfkit.bench.benchmark import benchmark as benchmark
    from perfkit.bench.report import BenchmarkReport as BenchmarkReport
    from perfkit.comparison.selection import compare as compare
    from perfkit.errors import BudgetError as BudgetError
    from perfkit.errors import PerfkitError as PerfkitError
    from perfkit.errors import PerfkitWarning as PerfkitWarning
    from perfkit.formats.bench_results import BenchmarkResult as BenchmarkResult
    from perfkit.formats.checkpoint_plan import CheckpointPlan as CheckpointPlan
    from perfkit.formats.memory_plan import MemoryPlan as MemoryPlan
    from perfkit.formats.parallel_plan import ParallelPlan as ParallelPlan
    from perfkit.formats.placement_plan import PlacementPlan as PlacementPlan
    from perfkit.layer_parallel.strategy import LayerParallelMixin
    from perfkit.memory.activation_checkpointing import ActivationCheckpointing as ActivationCheckpointing
    from perfkit.memory.memory_budget import MemoryBudget as MemoryBudget
    from perfkit.pipeline.strategy import PipelineMixin
    from perfkit.placement.strategy import PlacementMixin
    from perfkit.plans import load_plan as load_plan
    from perfkit.profiler.step_profiler import StepProfiler as StepProfiler
    from perfkit.trainer.logger import mlflow_logger as mlflow_logger
    from perfkit.tuning.placement_tuner import PlacementTuner as PlacementTuner

    LayerParallelStrategy = LayerParallelMixin
    PipelineStrategy = PipelineMixin
    PlacementStrategy = PlacementMixin

__all__ = _exports.NAMES


def __getattr__(name: str) -> _typing.Any:
    return _exports.load(name, __name__)


def __dir__() -> list[str]:
    return __all__
