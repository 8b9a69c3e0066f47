"""Measure, plan and cut the time and memory of PyTorch Lightning training."""

from __future__ import annotations

import typing as _typing

from perfkit import _exports

if _typing.TYPE_CHECKING:
    from perfkit.errors import BudgetError as BudgetError
    from perfkit.errors import PerfkitError as PerfkitError
    from perfkit.formats.checkpoint_plan import CheckpointPlan as CheckpointPlan
    from perfkit.formats.parallel_plan import ParallelPlan as ParallelPlan
    from perfkit.formats.placement_plan import PlacementPlan as PlacementPlan
    from perfkit.measure.benchmark import BenchmarkResult as BenchmarkResult
    from perfkit.measure.benchmark import benchmark as benchmark
    from perfkit.report.bench_report import BenchmarkReport as BenchmarkReport
    from perfkit.tracking.plans import load_plan as load_plan
    from perfkit.training.callbacks.activation_checkpointing import (
        ActivationCheckpointing as ActivationCheckpointing,
    )
    from perfkit.training.callbacks.placement_tuner import PlacementTuner as PlacementTuner
    from perfkit.training.callbacks.step_profiler import StepProfiler as StepProfiler
    from perfkit.training.logger import mlflow_logger as mlflow_logger
    from perfkit.training.strategies.for_pytorch_lightning import PlacementStrategy as PlacementStrategy
    from perfkit.training.strategies.layer_parallel.for_pytorch_lightning import (
        LayerParallelStrategy as LayerParallelStrategy,
    )
    from perfkit.training.strategies.pipeline.for_pytorch_lightning import (
        PipelineStrategy as PipelineStrategy,
    )

_HOMES = _exports.homes("pytorch_lightning")
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> _typing.Any:
    return _exports.load(name, _HOMES, __name__)


def __dir__() -> list[str]:
    return __all__
