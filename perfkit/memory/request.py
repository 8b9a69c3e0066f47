"""What the user asked of `ActivationCheckpointing`, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass

from perfkit.formats.checkpoint_plan import CheckpointPlan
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


@dataclass
class CheckpointingResults:
    """What a fit tells its callback."""

    plan: CheckpointPlan | None = None
    resumed: CheckpointPlan | None = None  # from the checkpoint, until the first step has judged it
    verification: Verification | None = None
