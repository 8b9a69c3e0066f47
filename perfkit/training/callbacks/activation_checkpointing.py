"""Trains within a memory budget by recomputing the cheapest activations in backward."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

from perfkit._torch.features import require
from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.files import parse_json
from perfkit.tracking.plans import resolve_plan
from perfkit.training.checkpointing.budget import Budget
from perfkit.training.checkpointing.fit import Fit
from perfkit.training.checkpointing.verification import Verification
from perfkit.training.packages import Callback
from perfkit.training.spawned import ReturnsResults

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_STATE_VERSION = 1


class ActivationCheckpointing(ReturnsResults, Callback):
    """Traces the real step, and recomputes as little as the budget allows. Results stay bit-identical.

    Args:
        budget: A share of plain training's activation peak (0.4, "40%"), or "min" for the least there is.
        max_memory: The whole peak on each device, such as "6GiB". With neither, the step is made to fit
            the memory there is, and nothing is recomputed if it fits already.
        plan: A plan to use as it is: a `CheckpointPlan`, a path or a `runs:/` URI.
        verify: Before training, run one batch with and without the plan, and log what differs.
    """

    _returned = ("_plan", "_verification")

    def __init__(
        self,
        budget: float | str | None = None,
        *,
        max_memory: int | str | None = None,
        plan: CheckpointPlan | str | os.PathLike | None = None,
        verify: bool = False,
    ) -> None:
        require("ActivationCheckpointing")
        self._budget = Budget.parse(budget, max_memory)
        if plan is not None and not self._budget.fits_what_there_is:
            raise PerfkitError(
                f"A given plan is used as it is, so {self._budget} would be ignored. Give one."
            )
        if not isinstance(verify, bool):
            raise PerfkitError(f"verify={verify!r} is not a truth value. Give True or False.")
        self._given = None if plan is None else resolve_plan(plan, CheckpointPlan)
        self._plan = self._given
        self._verify = verify
        self._verification: Verification | None = None
        self._resumed: CheckpointPlan | None = None
        self._fit: Fit | None = None

    @property
    def plan(self) -> CheckpointPlan | None:
        """The plan in force; None until the first step has been traced."""
        return self._plan

    @property
    def _planning(self) -> bool:
        return bool(self._fit and self._fit.controller and self._fit.controller.is_planning)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if stage != "fit":
            return
        if sum(isinstance(callback, ActivationCheckpointing) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise PerfkitError("The trainer has two ActivationCheckpointing callbacks. Keep one.")
        self._return_results(trainer)
        self._resumed = None
        self._fit = Fit(self, trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close()

    def state_dict(self) -> dict[str, Any]:
        plan = self._plan or self._resumed  # A resumed run may save before its first step.
        if plan is None or self._given is not None:
            return {}
        return {"version": _STATE_VERSION, "budget": self._budget.params(), "plan": plan.model_dump_json()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Under another budget it plans again. A plan that cannot be read costs no more than that."""
        source = "The checkpoint's plan"
        try:
            if state_dict.get("version") != _STATE_VERSION:
                raise PerfkitError(f"{source} is in a newer format than this perfkit reads. Upgrade perfkit.")
            if state_dict.get("budget") == self._budget.params():
                data = parse_json(str(state_dict.get("plan")).encode(), source)
                self._resumed = CheckpointPlan.from_data(data, source)
        except PerfkitError as error:
            warnings.warn(f"ActivationCheckpointing plans again. {error}", PerfkitWarning, stacklevel=1)
