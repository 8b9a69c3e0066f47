"""Holds each device's whole peak under a limit, with the fastest mix of techniques that fits."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.memory.budget import Budget
from perfkit.memory.budget_callback import BudgetCallback, truth_value
from perfkit.memory.mix_plans import MixPlans
from perfkit.memory.request import BudgetRequest
from perfkit.memory.stage_mixes import StageMixes
from perfkit.memory.techniques.tiled_loss.evaluation import TiledEvaluation
from perfkit.memory.techniques.waiting_state import WaitingState
from perfkit.plans import resolve_plan
from perfkit.trainer.protocols import HasSettings, StepRunner

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class MemoryBudget(BudgetCallback, HasSettings):
    """Trains an unchanged model within one limit on weights, gradients, optimizer state and activations.

    Args:
        max_memory: The whole peak on each device: a size such as "20GiB", a number of bytes, or "min" for the
            least that perfkit can reach. With none, the memory there is.
        exact: Use only techniques whose results are bit-identical to plain training's.
        plan: A plan to use as it is: a `MemoryPlan`, a path or a `runs:/` URI.
        verify: Before training, run one batch with and without the plan, and log what differs.
    """

    _plans, _plan_kind = MixPlans, MemoryPlan
    _request: BudgetRequest

    def __init__(
        self,
        max_memory: int | str | None = None,
        *,
        exact: bool = False,
        plan: MemoryPlan | str | os.PathLike | None = None,
        verify: bool = False,
    ) -> None:
        require("MemoryBudget")
        is_least = isinstance(max_memory, str) and max_memory.strip().lower() == "min"
        budget = Budget(least=True) if is_least else Budget.parse(None, max_memory)
        if plan is not None and max_memory is not None:
            raise PerfkitError(
                f"plan= is used as it is, so max_memory={max_memory!r} would be ignored. Give only one."
            )
        given = None if plan is None else resolve_plan(plan, MemoryPlan)
        if truth_value(exact, "exact") and given is not None and given.exactness != "bit-identical":
            raise PerfkitError(
                f"exact=True rules out this plan, whose grade is {given.exactness!r}. Give only one."
            )
        request = BudgetRequest(
            budget, given.checkpointing if given else None, truth_value(verify, "verify"), exact, given
        )
        super().__init__(request, given)
        self._evaluation: TiledEvaluation | None = None

    @property
    def plan(self) -> MemoryPlan | None:
        """The plan in force; None until the first batch has been traced."""
        return self._results.plan

    def for_stages(self, trainer: Trainer) -> StageMixes:
        return StageMixes(trainer, self._request, self._results)

    def _run_settings(self) -> Mapping[str, object]:
        return {
            "budget": self._request.budget,
            "exact": self._request.exact,
            "plan": self._request.given_plan,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_evaluation": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._evaluation = TiledEvaluation(
            trainer, self._request.budget, self._request.exact, lambda: self.plan
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keeps Lightning from loading all of the optimizer's state onto a device that has no room for it."""
        plan = self._request.given_plan or self._results.stored
        is_elsewhere = plan is not None and (plan.mix.shard_optimizer or plan.mix.offload)
        if (
            is_elsewhere
            and trainer.ckpt_path
            and len(trainer.optimizers) == 1
            and not isinstance(trainer.strategy, StepRunner)
        ):
            self._results.waiting_state = WaitingState(trainer.optimizers[0])

    def _close(self, trainer: Trainer) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
        if self._results.waiting_state is not None:  # No batch has run.
            self._results.waiting_state.deliver(lambda weight: True, on_host=True)
        self._evaluation = self._results.waiting_state = None
        super()._close(trainer)
