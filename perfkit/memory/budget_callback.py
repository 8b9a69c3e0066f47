"""What `ActivationCheckpointing` and `MemoryBudget` share as Lightning callbacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from perfkit.errors import PerfkitError
from perfkit.formats.files import Document
from perfkit.memory.fit_plans import FitPlans
from perfkit.memory.hooks import MemoryHooks
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.trainer.packages import Callback
from perfkit.trainer.protocols import MemoryLimits, MemoryPolicy
from perfkit.trainer.saved_plans import read_entry, read_plan, unless_unreadable
from perfkit.trainer.spawned import ReturnsResults
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_STATE_VERSION = 1


def truth_value(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise PerfkitError(f"{name}={value!r} is not a truth value. Give True or False.")
    return value


class BudgetCallback(ReturnsResults, MemoryPolicy, Callback):
    """A callback that runs each fit's steps under a memory plan, and keeps that plan in checkpoints."""

    _returned = ("_results",)
    _plans: ClassVar[type[FitPlans]]
    _plan_kind: ClassVar[type[Document]]

    def __init__(self, request: CheckpointingRequest, given: Document | None) -> None:
        self._request, self._results = request, CheckpointingResults(given)
        self._hooks: MemoryHooks | None = None
        self._save_guard: StepHooks | None = None

    @property
    def is_planning(self) -> bool:
        return self._hooks is not None and self._hooks.is_planning

    @property
    def limits(self) -> MemoryLimits:
        return self._request.limits()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None, "_save_guard": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)
        if stage != "fit":
            return
        if self._save_guard is not None:
            self._save_guard.close()
        names = [type(each).__name__ for each in trainer.callbacks if isinstance(each, BudgetCallback)]  # type: ignore[attr-defined]
        if len(names) > 1:
            both = f"two {names[0]} callbacks" if names[0] == names[1] else f"both {names[0]} and {names[1]}"
            raise PerfkitError(f"The trainer has {both}. Keep one.")
        self._return_results(trainer)
        self._results.resumed = self._results.stored = None
        self._hooks = MemoryHooks(trainer, self._request, self._results, self._plans)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._hooks is not None and self._hooks.batches is not None:
            self._hooks.batches.plans.end_fit()
        self._close(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is None:
            return
        if self._is_half_updated(hooks):
            self._save_guard = StepHooks(trainer, Order.MEMORY)
            self._save_guard.on(Point.SAVE, _refuse_to_save)
        hooks.close()

    def _is_half_updated(self, hooks: MemoryHooks | None) -> bool:
        return (
            hooks is not None and hooks.batches is not None and hooks.batches.plans.applied.has_moved_weights
        )

    def state_dict(self) -> dict[str, Any]:
        if self._is_half_updated(self._hooks):
            _refuse_to_save()
        plan = self._results.plan or self._results.resumed  # A resumed run may save before its first step.
        if plan is None or self._request.given is not None:
            return {}
        return {"version": _STATE_VERSION, "budget": self._request.params(), "plan": plan.model_dump_json()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up the checkpoint's plan, unless that was made for another budget."""
        with unless_unreadable(type(self).__name__):
            budget = read_entry(state_dict, _STATE_VERSION).get("budget")
            self._results.stored = read_plan(self._plan_kind, state_dict.get("plan"))
            self._results.resumed = self._results.stored if budget == self._request.params() else None


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise PerfkitError(
        "No checkpoint is saved: the last step ended inside backward, when MemoryBudget had updated some "
        "weights and not the others. Resume from an earlier checkpoint."
    )
