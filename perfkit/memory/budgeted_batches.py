"""Runs each batch under its plan, from before forward until after backward, and again after an OOM."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from perfkit._torch.dispatch import count_dispatch_modes
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.core.optimizers import weights_of
from perfkit.measure.capacity import free_bytes
from perfkit.memory.dry_runs import LeanDryRun
from perfkit.memory.fit_plans import FitPlans, FitSetting
from perfkit.memory.joined_loss import JoinedLossCheck
from perfkit.memory.oom_recovery import OomRecovery, can_recover_from
from perfkit.memory.outer_state import OuterState
from perfkit.memory.techniques.obstacles import has_hook
from perfkit.memory.undo import StepUndo
from perfkit.memory.watched_step import WatchedStep
from perfkit.microbatch.rules import NotExact
from perfkit.recompute.recording import pause_recording
from perfkit.recompute.step import RecordedStep
from perfkit.trainer.batches import loss_of
from perfkit.trainer.step_hooks import Order, Point, StepHooks

_LOOK_AT_FREE_MEMORY_EVERY_S = 0.05


class BudgetedBatches:
    """The steps of one fit, or of one trial. A step's context stays open from forward through backward."""

    def __init__(
        self,
        setting: FitSetting,
        plans: type[FitPlans],
        args: tuple[Any, ...],
        before_finish: Callable[[], None],
    ) -> None:
        self._setting, self._trainer, self._before_finish = setting, setting.trainer, before_finish
        self._module = module = setting.trainer.lightning_module
        self._outer = OuterState(module)
        self.plans = plans(setting, self._dry_run_of(args))
        self._undo = self._new_undo()
        self._recovery = OomRecovery(self._trainer, setting.log, self.plans, self._undo)
        self._step: RecordedStep | None = None
        self._call: tuple[Callable[..., Any], LeanDryRun, tuple[Any, ...]] | None = None
        self._losses: list[Tensor] = []
        self.is_in_forward = self._has_recovered = False
        self._looked_at_memory, self._is_first = 0.0, True
        self._joined = JoinedLossCheck(None if setting.in_trial else setting.request.budget.max_bytes)
        self._hooks = StepHooks(self._trainer, Order.MEMORY)
        self._hooks.on(Point.ZERO_GRAD, _without_recording)
        self._hooks.on(Point.AUTOGRAD, self._autograd)
        self._hooks.on(Point.LOG, self._recovery.on_log)

    def _dry_run_of(self, args: tuple[Any, ...]) -> LeanDryRun:
        return LeanDryRun(
            self._trainer, None if isinstance(args[0], Iterator) else args[0], args, self._outer
        )

    def _new_undo(self) -> StepUndo:
        request = self._setting.request
        has_no_limit = request.budget.fits_available_memory and request.given is None
        return StepUndo(self._trainer, self._outer, has_no_limit)

    @property
    def is_planning(self) -> bool:
        return self.plans.controller.is_planning or self.plans.made_dry_runs or self._has_recovered

    @property
    def is_recording(self) -> bool:
        return self._step is not None and self._step.recording is not None

    def close(self) -> None:
        self._end_step()
        self._end_batch()
        self._hooks.close()
        self.plans.close()

    # Forward.

    def forward(self, training_step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._end_step()  # One that had no backward.
        dry_run, self._has_recovered = self._dry_run_of(args), False
        self._call = training_step, dry_run, args
        self._recovery.before_batch(dry_run.batch)
        self.plans.sparse_gradients.note_batch(dry_run.batch)
        self._prepare(dry_run)
        self._recovery.before_forward(dry_run.batch)
        output, self._is_first = self._forward_until_it_fits(may_plan=True), False
        if not self._module.automatic_optimization:
            self._finish_step()
        elif output is None:
            self._end_step()
            self._end_batch()
        return output

    def _forward_until_it_fits(self, may_plan: bool) -> Any:
        assert self._call is not None
        training_step, dry_run, args = self._call
        while True:
            self.is_in_forward = True
            try:
                return self._forward(training_step, dry_run.batch, args)
            except NotExact as error:  # The runner has undone the batch.
                self.plans.bar("microbatches", error.reason)
            except BaseException as error:
                self._end_step()
                self._recover(error, in_backward=not may_plan)
            finally:
                self.is_in_forward = False
            if may_plan:
                self._prepare(dry_run)

    def _prepare(self, dry_run: LeanDryRun) -> None:
        while True:
            try:
                return self.plans.prepare(dry_run)
            except OOM_TYPES as error:
                if not is_out_of_memory(error) or self._setting.in_search:
                    raise
                self._has_recovered = True
                self._recovery.after_dry_run_failed(error, dry_run)

    def _forward(self, training_step: Callable[..., Any], batch: Any, args: tuple[Any, ...]) -> Any:
        applied = self.plans.applied
        applied.release()
        if applied.runner is not None:
            controller, is_joined = self.plans.controller, applied.runner.findings.is_joined
            with self._joined.around(controller, batch, self._is_first) if is_joined else nullcontext():
                return applied.in_microbatches(training_step, args, controller)
        self._step = step = self.plans.controller.begin(batch)
        step.__enter__()
        with applied.forward():
            output = training_step(*args)
        if isinstance(step, WatchedStep):
            step.after_forward()
        return output

    def _may_recover(self, error: BaseException) -> bool:
        """Lightning's search for a batch size wants to see an OOM, and an iterator's batch is gone."""
        assert self._call is not None
        return can_recover_from(error) and not self._setting.in_search and self._call[1].batch is not None

    def _recover(self, error: BaseException, in_backward: bool) -> list[Tensor] | None:
        """Raises unless the batch can run again."""
        assert self._call is not None
        if not self._may_recover(error):
            raise error
        self._has_recovered = True
        return self._recovery.recover(error, self._call[1], in_backward)

    # Backward.

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_forward:  # Manual optimization, where the step ends with `training_step`.
            self._recovery.before_backward()
            return original(loss, *args, **kwargs)
        self._losses = [loss]
        try:
            result = original(loss, *args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        self._finish_step()
        return result

    def _autograd(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_forward or self._call is None:
            return original(loss, *args, **kwargs)
        self._recovery.before_backward()
        while True:
            try:
                self._insist_on_room()
                with self.plans.applied.backward(self._step.tape if self._step else None):
                    return original(loss, *args, **kwargs)
            except BaseException as error:
                self._end_step()
                if not self._may_recover(error):
                    raise
                after_hooks = self._state_after_hooks()
                self._recovery.after_backward_failed(loss)
                for failed in (loss, *self._losses):
                    failed.detach_()  # Lightning holds it, and with it all that backward has not reached.
                rest = self._recover(error, in_backward=True)
            self._losses = []
            loss, kwargs = self._loss_again(after_hooks), kwargs | ({"inputs": rest} if rest else {})

    def _insist_on_room(self) -> None:
        """Raises an OOM now if backward would, since that could not be undone once a weight has moved."""
        if self.plans.applied.updates_in_backward and (now := time.monotonic()) > self._looked_at_memory:
            self._looked_at_memory = now + _LOOK_AT_FREE_MEMORY_EVERY_S
            for device, needed in self.plans.controller.growth_in_backward().items():
                if (free := free_bytes(device)) < needed:
                    self._looked_at_memory = 0.0
                    raise MemoryError(
                        f"Backward needs {needed} more bytes on {device}, and {free:.0f} are free."
                    )

    def _state_after_hooks(self) -> StepUndo | None:
        """The hooks between forward and backward have run once, and what they did must stand."""
        if not has_hook(self._trainer, "on_before_zero_grad", "on_before_backward"):
            return None
        (state := self._new_undo()).mark(None)
        return state

    def _loss_again(self, after_hooks: StepUndo | None) -> Tensor:
        """Runs forward again inside Lightning's backward, and returns the loss as Lightning scales it."""
        assert self._call is not None
        may_plan = (
            self._trainer.world_size == 1
        )  # DDP's reducer is armed, and would take a dry run's gradients.
        if may_plan:
            self._prepare(self._call[1])
        self.plans.controller.learns_in_dry_runs &= may_plan
        with (
            StepHooks(self._trainer, Order.DRY_RUN) as muted,
            self._trainer.precision_plugin.train_step_context(),
        ):
            muted.on(Point.MODULE_LOG, lambda *_, **__: None)
            loss = loss_of(self._forward_until_it_fits(may_plan))
        assert loss is not None
        self.plans.applied.forget_released()
        if after_hooks is not None:
            after_hooks.restore()
            after_hooks.close()
        loss, scaler = (
            loss / self._trainer.accumulate_grad_batches,
            getattr(self._trainer.precision_plugin, "scaler", None),
        )
        return loss if scaler is None else scaler.scale(loss)

    def manual_update(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Steps an optimizer inside `training_step`, unrecorded."""
        step = self._step
        if step is None:
            return original(optimizer, closure, *args, **kwargs)

        def recorded_closure() -> Any:
            with step.closure(optimizer):
                loss = closure()
            self._recovery.has_stepped = True
            with pause_recording():
                self.plans.applied.before_update(weights_of(optimizer))
            return loss

        with step.optimizer_step():
            return original(optimizer, recorded_closure, *args, **kwargs)

    # After backward.

    def _end_step(self) -> RecordedStep | None:
        step = self._step
        if step is not None:
            step.__exit__()
        self._step = None
        return step

    def _end_batch(self) -> None:
        self._recovery.after_step()
        self._call, self._losses = None, []

    def _finish_step(self) -> None:
        step, call, plans = self._end_step(), self._call, self.plans
        plans.applied.before_update()
        self._before_finish()
        if step is not None:
            plans.controller.finish(step)
        self._end_batch()
        # A step that grew may be the only one of its kind for a while, so it is traced now.
        if call is not None and plans.controller.has_just_grown():
            with self._undo.with_its_draws():
                plans.learn_from(self._dry_run_of(call[2]))


def _without_recording(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not count_dispatch_modes():
        return original(*args, **kwargs)
    with pause_recording():  # It comes between forward and backward, with an op for each weight.
        return original(*args, **kwargs)
