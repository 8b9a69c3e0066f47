"""Trains within a memory budget by recomputing the cheapest activations in backward."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.memory.budget import Budget
from perfkit.memory.budget_callback import BudgetCallback, truth_value
from perfkit.memory.recompute_plans import RecomputePlans
from perfkit.memory.request import CheckpointingRequest
from perfkit.memory.stages import StageMemory
from perfkit.plans import resolve_plan
from perfkit.trainer.protocols import HasSettings

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class ActivationCheckpointing(BudgetCallback, HasSettings):
    """Traces the real step, and recomputes as little as the budget allows. Results stay bit-identical.

    Args:
        budget: A share of plain training's activation peak (0.4, "40%"), or "min" for the minimum.
        max_memory: The whole peak on each device, such as "6GiB". With neither, the step is made to fit
            the available memory, and nothing is recomputed if it fits already.
        plan: A plan to use as it is: a `CheckpointPlan`, a path or a `runs:/` URI.
        verify: Before training, run one batch with and without the plan, and log what differs.
    """

    _plans, _plan_kind = RecomputePlans, CheckpointPlan

    def __init__(
        self,
        budget: float | str | None = None,
        *,
        max_memory: int | str | None = None,
        plan: CheckpointPlan | str | os.PathLike | None = None,
        verify: bool = False,
    ) -> None:
        require("ActivationCheckpointing")
        parsed = Budget.parse(budget, max_memory)
        if plan is not None and not parsed.fits_available_memory:
            raise PerfkitError(f"plan= is used as it is, so {parsed} would be ignored. Give only one.")
        given = None if plan is None else resolve_plan(plan, CheckpointPlan)
        super().__init__(CheckpointingRequest(parsed, given, truth_value(verify, "verify")), given)

    @property
    def plan(self) -> CheckpointPlan | None:
        """The plan in force; None until the first step has been traced."""
        return self._results.plan

    def for_stages(self, trainer: Trainer) -> StageMemory:
        return StageMemory(trainer, self._request, self._results)

    def _run_settings(self) -> Mapping[str, object]:
        return {"budget": self._request.budget, "plan": self._request.given}
