"""What the user asked of `ActivationCheckpointing` or `MemoryBudget`, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.memory.budget import Budget
from perfkit.memory.verification import Verification
from perfkit.trainer.protocols import MemoryLimits


@dataclass(frozen=True)
class CheckpointingRequest:
    """The callback's arguments, checked."""

    budget: Budget
    given: CheckpointPlan | None
    verify: bool

    def params(self) -> dict[str, object]:
        return self.budget.params() | ({"budget": "plan"} if self.given else {})

    def limits(self) -> MemoryLimits:
        budget, given = self.budget, self.given
        share = min(1.0, max(given.share, 0.01)) if given else 0.0 if budget.least else budget.share
        return MemoryLimits(share, budget.max_bytes, given is not None, budget.params())


@dataclass(frozen=True)
class BudgetRequest(CheckpointingRequest):
    """`MemoryBudget`'s arguments, checked. `given` is the recompute part of `given_plan`."""

    exact: bool = False
    given_plan: MemoryPlan | None = None

    def params(self) -> dict[str, object]:
        budget = self.budget
        limit = "plan" if self.given else "min" if budget.least else budget.max_bytes or "fit"
        return {"max_memory": limit, "exact": self.exact}

    def limits(self) -> MemoryLimits:
        return replace(super().limits(), params=self.params())


@dataclass
class CheckpointingResults:
    """What a fit tells its callback."""

    plan: Any = None  # a `CheckpointPlan` or a `MemoryPlan`
    resumed: Any = None  # from the checkpoint, until the first step has judged it
    stored: Any = None  # the checkpoint's plan, for whatever budget
    waiting_state: Any = None  # a resumed optimizer's, until the plan says where it goes
    verification: Verification | None = None
