"""What the profiler must know of `MemoryBudget`'s plan."""

from __future__ import annotations

from typing import Any

from perfkit.formats.memory_plan import MemoryPlan
from perfkit.trainer.protocols import memory_policy


def memory_plan(trainer: Any) -> MemoryPlan | None:
    policy = memory_policy(trainer)
    return plan if policy and isinstance(plan := policy.plan, MemoryPlan) else None


def runs_microbatches(trainer: Any) -> bool:
    """Whether each batch runs on this device in pieces, one after another."""
    plan = memory_plan(trainer)
    return plan is not None and plan.mix.microbatch_rows is not None
