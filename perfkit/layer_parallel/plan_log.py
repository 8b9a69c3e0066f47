"""Logs a parallel plan: its predicted times, its JSON and its picture."""

from __future__ import annotations

from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.trainer.plan_log import ArtifactLog, Files, log_files


def predicted_metrics(plan: ParallelPlan) -> dict[str, float]:
    """Returns the step times that the searches predicted. A plan from a mapping has none."""
    if plan.predicted_ms is None:
        return {}
    searches = {f"parallel/{name}_ms": ms for name, ms in plan.searches_ms.items()}
    return {"parallel/predicted_ms": plan.predicted_ms, **searches}


def log_plan(log: ArtifactLog, plan: ParallelPlan) -> None:
    def files() -> Files:
        yield "plans/parallel.json", plan.to_json()
        from perfkit.layer_parallel.picture import parallel_svg  # matplotlib is slow to import

        yield "plans/parallel.svg", parallel_svg(plan)

    log_files(log, "the parallel plan", files)
