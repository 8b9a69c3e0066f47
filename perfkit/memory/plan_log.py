"""What a run records about its checkpoint plan or its memory plan."""

from __future__ import annotations

import logging
from typing import Any

from perfkit.core.warn import warn, warn_on_error
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.sizes import MIB
from perfkit.memory.replanning import NewPlan
from perfkit.memory.verification import Verification
from perfkit.recompute.planning.largest_batch import largest_batches
from perfkit.trainer.plan_log import Files, log_files
from perfkit.trainer.run_log import RunLog


def log_plan(log: RunLog, plan: CheckpointPlan, step: int, new: NewPlan | None = None) -> None:
    """Logs a plan's files and metrics. `new` is given if the plan was made in this run."""

    def files() -> Files:
        from perfkit.memory.picture import checkpoint_picture  # matplotlib is slow to import

        yield "plans/checkpoint.json", plan.to_json()
        yield "plans/checkpoint.svg", checkpoint_picture(plan)
        if new:
            yield "plans/graph.json", new.planner.graph.model_dump_json()

    logging.getLogger("perfkit").info("%s", plan)
    figures = {
        "checkpoint/plain_activation_mib": plan.plain_activation_bytes / MIB,
        "checkpoint/predicted_activation_mib": plan.activation_bytes / MIB,
        "checkpoint/predicted_recompute_ms": plan.recompute_ms,
    }
    log.log_metrics(figures | ({"checkpoint/solve_s": new.seconds} if new else {}), step)
    log_files(log, "the checkpoint plan", files)


def log_memory_plan(
    log: RunLog, plan: MemoryPlan, step: int, new: NewPlan | None = None, seconds: float = 0.0
) -> None:
    """Logs a plan's files and metrics. `new` is given if the plan was made in this run, in `seconds`."""

    def files() -> Files:
        yield "plans/memory.json", plan.to_json()
        if new:
            yield "plans/graph.json", new.trace.graph.model_dump_json()
        from perfkit.memory.budget_picture import budget_picture  # matplotlib is slow to import

        yield "plans/memory.svg", budget_picture(plan)

    logging.getLogger("perfkit").info("%s", plan)
    figures = {
        "budget/plain_peak_mib": plan.plain_peak_bytes / MIB,
        "budget/predicted_peak_mib": plan.peak_bytes / MIB,
        "budget/predicted_added_ms": plan.added_ms,
    }
    log.log_metrics(figures | ({"budget/planning_s": seconds} if new else {}), step)
    log_files(log, "the memory plan", files)


def log_largest_batches(log: RunLog, new: NewPlan, batch_size: int, step: int) -> None:
    with warn_on_error(lambda error: f"perfkit could not log the largest batch that fits: {error!r}"):
        devices = new.planner.graph.devices
        batch_bytes = [new.room.batch_bytes[device] for device in devices]
        plain, least = largest_batches(new.planner, batch_size, new.room.for_samples(devices), batch_bytes)
        log.log_metrics({"checkpoint/largest_batch_plain": plain, "checkpoint/largest_batch": least}, step)


def report_verification(trainer: Any, log: RunLog, verification: Verification, is_exact: bool = True) -> None:
    log.log_metrics(verification.metrics(), trainer.global_step)
    trainer.print(verification)
    if is_exact and (verification.output_difference or verification.gradient_difference):
        warn(
            "The step gave other results with the checkpoint plan than without. On CUDA, set "
            "Trainer(deterministic=True) and verify again: two plain steps differ there too."
        )
