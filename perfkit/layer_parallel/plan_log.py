"""What a run records about its layers' splits."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from perfkit.errors import PerfkitWarning
from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.tracking.run import TrackedRun

if TYPE_CHECKING:
    from perfkit.trainer.run_log import RunLog


def log_plan(log: RunLog | TrackedRun, plan: ParallelPlan) -> None:
    if plan.predicted_ms is not None:
        searches = {f"parallel/{name}_ms": ms for name, ms in plan.searches_ms.items()}
        log.log_metrics({"parallel/predicted_ms": plan.predicted_ms, **searches})
    if not isinstance(log, TrackedRun) and not log.keeps_artifacts:
        return
    try:
        log.log_artifact("plans/parallel.json", plan.to_json())
        from perfkit.layer_parallel.picture import parallel_svg  # matplotlib is slow to import

        log.log_artifact("plans/parallel.svg", parallel_svg(plan))
    except Exception as error:
        warnings.warn(f"perfkit could not log the parallel plan: {error!r}", PerfkitWarning, stacklevel=2)
