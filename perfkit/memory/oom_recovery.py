"""Undoes a step that ran out of memory (OOM), or whose replay differed, so that its batch can run again."""

from __future__ import annotations

import gc
import inspect
import logging
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.autograd import function_of
from perfkit._torch.tensors import version_of, weak_ref
from perfkit.core.oom import is_out_of_memory
from perfkit.core.optimizers import weights_of
from perfkit.core.snapshot import are_the_same
from perfkit.core.storages import leaves_under
from perfkit.core.warn import warn
from perfkit.errors import BudgetError, PerfkitError
from perfkit.formats.checkpoint_plan import value_key
from perfkit.memory.dry_runs import LeanDryRun
from perfkit.memory.fit_plans import FitPlans
from perfkit.memory.model_parts import is_perfkits
from perfkit.memory.undo import StepUndo
from perfkit.recompute.checked import ReplayMismatch
from perfkit.recompute.saved_tensors import nodes_under
from perfkit.trainer.packages import overrides
from perfkit.trainer.run_log import RunLog

_FIRST_WAIT = 4  # steps under the leaner plan. It doubles each time that the faster one fails again.
_COMMUNICATES = "it may have communicated with other ranks, which cannot run it again"
_REMEDY = "Give a lower max_memory, so that the plan leaves more room, or use a smaller batch."


class StepOutOfMemory(BudgetError, torch.OutOfMemoryError):
    """A step ran out of memory, and could not be run again."""


def _is_unchanged(gradient: Tensor | None, before: tuple[Any, int] | None) -> bool:
    if before is None or gradient is None:
        return before is gradient
    old, version = before
    return old() is gradient and version_of(gradient) == version


def can_recover_from(error: BaseException) -> bool:
    return is_out_of_memory(error) or isinstance(error, ReplayMismatch)


def _ended(error: BaseException, why: str) -> PerfkitError:
    if isinstance(error, ReplayMismatch):
        return PerfkitError(f"{error} The step cannot run again with that value kept, because {why}.")
    opening = f"The step ran out of memory, and cannot run again, because {why}."
    return StepOutOfMemory(f"{opening} {_REMEDY} {type(error).__name__}: {error}")


class OomRecovery:
    """Follows each step far enough to undo it, and brings the faster plan back once memory allows."""

    def __init__(self, trainer: Any, log: RunLog, plans: FitPlans, undo: StepUndo) -> None:
        self._trainer, self._log, self._plans, self._undo = trainer, log, plans, undo
        self._listed: list[Tensor] = []  # the module's weights, and then the optimizers'
        self._weights: list[Tensor] = []  # each of them once
        self._reruns_segments = False  # whether the failed backward may run others inside it
        self._gradients: dict[int, tuple[Any, int]] | None = None  # before this step's first backward
        self._logged = self._logged_before = self._count = 0
        self._wait, self._steps_since_back = _FIRST_WAIT, 0
        self._steps_left: int | None = None  # under the leaner plan
        self.has_stepped = False

    def before_batch(self, batch: Any) -> None:
        self._steps_since_back += 1
        if self._steps_left is not None:
            self._steps_left -= 1
            if self._steps_left < 0:
                self._steps_left = None if self._plans.go_back(batch) else _FIRST_WAIT
                if self._steps_left is None:
                    self._steps_since_back = 0
                    logging.getLogger("perfkit").info("There is memory again, so the faster plan is back.")

    def before_forward(self, batch: Any) -> None:
        self._undo.mark(batch)
        self._gradients, self.has_stepped = None, False
        self._logged = self._logged_before = 0

    def on_log(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Passes over the values that an undone run has logged already."""
        self._logged += 1
        if self._logged > self._logged_before:
            original(*args, **kwargs)

    def before_backward(self) -> None:
        if self._gradients is None:
            listed = [*self._undo.weights, *weights_of(*self._trainer.optimizers)]
            if not are_the_same(listed, self._listed):
                self._listed, self._weights = listed, list({id(weight): weight for weight in listed}.values())
            self._gradients = {
                id(weight): (weak_ref(gradient), version_of(gradient))
                for weight in self._weights
                if (gradient := weight.grad) is not None
            }

    def after_backward_failed(self, loss: Tensor) -> None:
        """Looks for a reentrant checkpoint, whose weights no backward can be limited to."""
        functions = [
            function
            for node in nodes_under([loss])
            if (function := function_of(node)) is not None and not is_perfkits(function)
        ]
        trained = {id(weight) for weight in self._weights if weight.requires_grad}
        codes = [getattr(inspect.unwrap(function.backward), "__code__", None) for function in functions]
        self._reruns_segments = bool(functions) and (
            not trained <= set(map(id, leaves_under([loss])))
            or any("backward" in code.co_names for code in codes if code)
        )

    def after_step(self) -> None:
        self._undo.close()
        self._gradients = None

    def recover(self, error: BaseException, dry_run: LeanDryRun, in_backward: bool) -> list[Tensor] | None:
        """Undoes the step and takes a leaner plan, or raises `StepOutOfMemory`.

        Returns the weights that still lack this batch's gradient, where the others keep theirs.
        """
        traceback.clear_frames(error.__traceback__)
        rest = self._weights_without_gradient() if self._gradients is not None else None
        is_reducing = in_backward and self._trainer.world_size > 1
        keeps = rest is not None and (is_reducing or bool(self._gradients))
        if why := self._why_not() or (self._why_not_finish(rest or [], in_backward) if keeps else None):
            raise _ended(error, why) from error
        self._undo.restore()
        self._logged, self._logged_before = 0, max(self._logged, self._logged_before)
        for weight in self._weights if rest is not None and not keeps else ():
            weight.grad = None
        if not isinstance(error, ReplayMismatch):
            self._go_leaner(
                error, None if is_reducing else dry_run, "forward" if rest is None else "backward"
            )
        elif self._plans.controller.cache.never_replay(error.output):
            assert error.output is not None
            warn(f"The replay of {value_key(*error.output)} differed. It is kept, and the batch runs again.")
        else:
            raise error
        if not in_backward:
            self._gradients = None
        return rest if keeps and len(rest or ()) < sum(w.requires_grad for w in self._weights) else None

    def after_dry_run_failed(self, error: BaseException, dry_run: LeanDryRun) -> None:
        """Takes a leaner plan, or raises `StepOutOfMemory`. The dry run has undone itself."""
        traceback.clear_frames(error.__traceback__)
        if self._plans.communicates:
            raise _ended(error, _COMMUNICATES) from error
        self._go_leaner(error, dry_run, "a dry run")

    def _go_leaner(self, error: BaseException, dry_run: LeanDryRun | None, where: str) -> None:
        gc.collect()
        if not self._plans.go_leaner(dry_run):
            raise _ended(error, "no plan needs less memory") from error
        came_back_too_soon = self._count and self._steps_left is None and self._steps_since_back < self._wait
        self._wait *= 2 if came_back_too_soon else 1
        self._count, self._steps_left, step = self._count + 1, self._wait, self._trainer.global_step
        warn(f"Step {step} ran out of memory in {where}, so its batch runs again under a leaner plan.")
        self._log.log_metrics({"budget/oom_recoveries": self._count}, step)

    def _weights_without_gradient(self) -> list[Tensor]:
        assert self._gradients is not None
        trained = (weight for weight in self._weights if weight.requires_grad)
        return [weight for weight in trained if _is_unchanged(weight.grad, self._gradients.get(id(weight)))]

    def _why_not(self) -> str | None:
        if self.has_stepped or self._plans.applied.has_moved_weights:
            return "some weights have been updated already. Resume from the last checkpoint"
        if self._plans.communicates:
            return _COMMUNICATES
        return self._undo.why_not()

    def _why_not_finish(self, rest: list[Tensor], in_backward: bool) -> str | None:
        """Gradients that were accumulated or sent to other ranks stay. Backward can add the rest."""
        module = self._trainer.lightning_module
        if len(rest) == sum(weight.requires_grad for weight in self._weights):
            return None
        if in_backward and self._reruns_segments:
            return (
                "a part of its gradients has been accumulated or reduced already, and a reentrant checkpoint "
                "cannot add the rest (use_reentrant=False can)"
            )
        if not in_backward or not rest or overrides(type(module), "backward") or self._plans.applied.runner:
            return "a part of its gradients has been accumulated or reduced already"
        return None
