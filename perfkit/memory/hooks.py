"""Connects a fit's memory plans to Lightning's step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from perfkit._torch.compiler import on_compiling
from perfkit._torch.features import COMPILED_CHECKPOINTING, require, why_too_old
from perfkit.core.trees import shapes_in
from perfkit.errors import BudgetError
from perfkit.measure.capacity import unfragmented_heap
from perfkit.memory.budgeted_batches import BudgetedBatches
from perfkit.memory.controller import Controller
from perfkit.memory.fit_plans import FitPlans, FitSetting
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.recompute.recording import ready_for_any_step
from perfkit.trainer.protocols import StepRunner, memory_policy
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class MemoryHooks:
    """Hands each step of one `fit` to a `BudgetedBatches`. Each trial of Lightning's Tuner gets its own.

    It uses step hooks, because `Tuner.scale_batch_size` runs its trials without callbacks.
    """

    def __init__(
        self,
        trainer: Trainer,
        request: CheckpointingRequest,
        results: CheckpointingResults,
        plans: type[FitPlans],
    ) -> None:
        self.batches: BudgetedBatches | None = None
        self._trainer, self._request, self._results, self._plans = trainer, request, results, plans
        self._attempt: object = None
        self._log = RunLog(trainer)
        self._hooks = StepHooks(trainer, Order.MEMORY)
        self._for_the_fit = ExitStack()
        self._for_the_fit.enter_context(ready_for_any_step())
        self._has_compiled = False
        if why_too_old(COMPILED_CHECKPOINTING):
            self._for_the_fit.enter_context(on_compiling(self._note_compiling))
        if request.budget.fits_available_memory:
            self._for_the_fit.enter_context(unfragmented_heap())
        if isinstance(trainer.strategy, StepRunner):  # It applies the policy itself, through `StageMemory`.
            self._log.log_params(request.params())
            return
        self._hooks.on(Point.FORWARD, self._training_step)
        self._hooks.on(Point.BACKWARD, self._backward)
        self._hooks.on(Point.OPTIMIZER, self._optimizer_step)

    @property
    def controller(self) -> Controller | None:
        return None if self.batches is None else self.batches.plans.controller

    @property
    def is_planning(self) -> bool:
        return self.batches is not None and self.batches.is_planning

    def close(self) -> None:
        self._end_attempt()
        self._hooks.close()
        self._for_the_fit.close()

    def _end_attempt(self) -> None:
        batches, self.batches = self.batches, None
        if batches is not None:
            batches.close()

    def _note_compiling(self, *_: Any) -> None:
        """Notes compiling in the step. It finds compiled functions too, which the model does not show."""
        self._has_compiled |= self.batches is None or self.batches.is_recording

    @property
    def _in_search(self) -> bool:
        """Whether the trial is one of `Tuner.scale_batch_size`, which leaves no callback at all."""
        return not self._trainer.callbacks  # type: ignore[attr-defined]

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._trainer.strategy.model, DistributedDataParallel):
            return self._run_batch(original, *args, *kwargs.values())
        # Inside DDP's forward, one rank can run its step again without the others.
        with StepHooks(self._trainer, Order.MEMORY) as inside:

            def once(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                inside.close()
                return self._run_batch(step, *args, *kwargs.values())

            inside.on(Point.MODULE_STEP, once)
            return original(*args, **kwargs)

    def _run_batch(self, forward: Callable[..., Any], *args: Any) -> Any:
        in_trial, in_search = memory_policy(self._trainer) is None, self._in_search
        # The batch-size search tries each size as if training began with it.
        attempt = in_trial, shapes_in(args[0]) if in_search and not isinstance(args[0], Iterator) else None
        if attempt != self._attempt:
            self._attempt = attempt
            self._end_attempt()
        with self._refusal_as_the_tuner_expects():
            if self.batches is None:
                setting = FitSetting(
                    self._trainer, self._request, self._results, self._log, in_trial, in_search
                )
                self.batches = BudgetedBatches(setting, self._plans, args, self._refuse_compiled_code)
            return self.batches.forward(forward, args)

    def _refuse_compiled_code(self) -> None:
        if self._has_compiled:
            require(COMPILED_CHECKPOINTING)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.batches is None:
            return original(*args, **kwargs)
        with self._refusal_as_the_tuner_expects():
            return self.batches.backward(original, *args, **kwargs)

    def _optimizer_step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.batches is not None and self.batches.is_in_forward:
            return self.batches.manual_update(original, optimizer, closure, *args, **kwargs)
        result = original(optimizer, closure, *args, **kwargs)
        if self.batches is not None:
            self.batches.plans.after_update()
        return result

    @contextmanager
    def _refusal_as_the_tuner_expects(self) -> Iterator[None]:
        try:
            yield
        except (BudgetError, MemoryError) as error:
            if not self._in_search:
                raise
            # Lightning's batch-size search knows a batch that is too large by these words alone.
            raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory. {error}") from None
