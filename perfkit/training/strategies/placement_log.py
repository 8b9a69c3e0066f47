"""What a run records about its placement."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from perfkit.errors import PerfkitWarning
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.training.run_log import RunLog

if TYPE_CHECKING:
    from perfkit.training.strategies.auto_placement import Found


@contextmanager
def _training_goes_on(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"perfkit could not log {what}: {error!r}", PerfkitWarning, stacklevel=3)


def log_plan(log: RunLog, plan: PlacementPlan) -> None:
    if log.keeps_artifacts:
        with _training_goes_on("the placement"):
            from perfkit.report.placement_picture import placement_svg  # matplotlib is slow to import

            log.log_artifact("plans/placement.json", plan.to_json())
            log.log_artifact("plans/placement.svg", placement_svg(plan))


def log_search(log: RunLog, found: Found) -> None:
    log.log_metrics({"placement/predicted_ms": found.outcome.makespan_ms})
    if log.keeps_artifacts:
        with _training_goes_on("the placement search"):
            from perfkit.report.search_files import search_files

            log.log_artifact("plans/graph.json", found.step.model_dump_json())
            log.log_artifact("plans/devices.json", found.problem.hardware.to_json())
            for path, content in search_files(found.problem, found.search, found.outcome):
                log.log_artifact(f"search/{path}", content)
