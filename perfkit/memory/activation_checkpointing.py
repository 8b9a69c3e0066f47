"""Trains within a memory budget by recomputing the cheapest activations in backward."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.memory.budget import Budget
from perfkit.memory.hooks import CheckpointingHooks
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.memory.stages import StageMemory
from perfkit.plans import resolve_plan
from perfkit.trainer.packages import Callback
from perfkit.trainer.protocols import HasSettings, MemoryLimits, MemoryPolicy
from perfkit.trainer.saved_plans import read_entry, read_plan, unless_unreadable
from perfkit.trainer.spawned import ReturnsResults

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_STATE_VERSION = 1


class ActivationCheckpointing(ReturnsResults, MemoryPolicy, HasSettings, Callback):
    """Traces the real step, and recomputes as little as the budget allows. Results stay bit-identical.

    Args:
        budget: A share of plain training's activation peak (0.4, "40%"), or "min" for the minimum.
        max_memory: The whole peak on each device, such as "6GiB". With neither, the step is made to fit
            the available memory, and nothing is recomputed if it fits already.
        plan: A plan to use as it is: a `CheckpointPlan`, a path or a `runs:/` URI.
        verify: Before training, run one batch with and without the plan, and log what differs.
    """

    _returned = ("_results",)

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
        if not isinstance(verify, bool):
            raise PerfkitError(f"verify={verify!r} is not a truth value. Give True or False.")
        given = None if plan is None else resolve_plan(plan, CheckpointPlan)
        self._request = CheckpointingRequest(parsed, given, verify)
        self._results = CheckpointingResults(given)
        self._hooks: CheckpointingHooks | None = None

    @property
    def plan(self) -> CheckpointPlan | None:
        """The plan in force; None until the first step has been traced."""
        return self._results.plan

    @property
    def is_planning(self) -> bool:
        return self._hooks is not None and self._hooks.is_planning

    @property
    def limits(self) -> MemoryLimits:
        return self._request.limits()

    def for_stages(self, trainer: Trainer) -> StageMemory:
        return StageMemory(trainer, self._request, self._results)

    def _run_settings(self) -> Mapping[str, object]:
        return {"budget": self._request.budget, "plan": self._request.given}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if stage != "fit":
            return
        if sum(isinstance(callback, ActivationCheckpointing) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise PerfkitError("The trainer has two ActivationCheckpointing callbacks. Keep one.")
        self._return_results(trainer)
        self._results.resumed = None
        self._hooks = CheckpointingHooks(trainer, self._request, self._results)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.close()

    def state_dict(self) -> dict[str, Any]:
        plan = self._results.plan or self._results.resumed  # A resumed run may save before its first step.
        if plan is None or self._request.given is not None:
            return {}
        budget = self._request.budget.params()
        return {"version": _STATE_VERSION, "budget": budget, "plan": plan.model_dump_json()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up the checkpoint's plan, unless that was made for another budget."""
        with unless_unreadable("ActivationCheckpointing"):
            if read_entry(state_dict, _STATE_VERSION).get("budget") == self._request.budget.params():
                self._results.resumed = read_plan(CheckpointPlan, state_dict.get("plan"))
