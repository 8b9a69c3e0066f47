"""What a run records about its checkpoint plan."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from perfkit.errors import PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB
from perfkit.planning.checkpoint.largest_batch import largest_batches
from perfkit.training.checkpointing.controller import Planned
from perfkit.training.run_log import RunLog

logger = logging.getLogger("perfkit")


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"perfkit could not log the checkpoint plan: {error!r}", PerfkitWarning, stacklevel=3)


def log_plan(log: RunLog, plan: CheckpointPlan, step: int, planned: Planned | None = None) -> None:
    """`planned` is there when the plan was made in this run."""
    with _never_failing():
        logger.info("%s", plan)
        figures = {
            "checkpoint/plain_activation_mib": plan.plain_activation_bytes / MIB,
            "checkpoint/predicted_activation_mib": plan.activation_bytes / MIB,
            "checkpoint/predicted_recompute_ms": plan.recompute_ms,
        }
        log.log_metrics(figures | ({"checkpoint/solve_s": planned.seconds} if planned else {}), step)
        if not log.keeps_artifacts:
            return
        from perfkit.report.checkpoint_picture import checkpoint_picture

        log.log_artifact("plans/checkpoint.json", plan.to_json())
        log.log_artifact("plans/checkpoint.svg", checkpoint_picture(plan))
        if planned:
            log.log_artifact("plans/graph.json", planned.planner.graph.model_dump_json())


def log_largest_batches(log: RunLog, planned: Planned, batch_size: int, step: int) -> None:
    with _never_failing():
        devices = planned.planner.graph.devices
        batch_bytes = [planned.room.batch_bytes[device] for device in devices]
        plain, least = largest_batches(
            planned.planner, batch_size, planned.room.for_samples(devices), batch_bytes
        )
        log.log_metrics({"checkpoint/largest_batch_plain": plain, "checkpoint/largest_batch": least}, step)
