"""Connects the controller to Lightning's step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from perfkit._torch.compiler import forget_compiled_code, on_compiling
from perfkit._torch.features import COMPILED_CHECKPOINTING, require, why_too_old
from perfkit.core.modules import is_compiled
from perfkit.core.trees import shapes_in
from perfkit.errors import BudgetError
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import unfragmented_heap
from perfkit.memory import plan_log
from perfkit.memory.compiled import fit_compiled_code
from perfkit.memory.controller import Controller, TrainingContext
from perfkit.memory.limits import StepLimits
from perfkit.memory.plans import check_made_for, differences
from perfkit.memory.replanning import NewPlan
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.memory.verification import verify
from perfkit.recompute.recording import pause_recording, ready_for_any_step
from perfkit.recompute.step import RecordedStep
from perfkit.trainer.batches import evident_batch_size
from perfkit.trainer.dry_run import DryRun
from perfkit.trainer.packages import has_torch_profiler
from perfkit.trainer.protocols import StepRunner, memory_policy
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class CheckpointingHooks:
    """Applies the recompute plan to each step of one `fit`.

    It uses step hooks, because `Tuner.scale_batch_size` runs its trials without callbacks.
    """

    def __init__(
        self, trainer: Trainer, request: CheckpointingRequest, results: CheckpointingResults
    ) -> None:
        self.controller: Controller | None = None
        self._trainer, self._request, self._results = trainer, request, results
        self._log = RunLog(trainer)
        self._step: RecordedStep | None = None
        self._in_training_step = False
        self._attempt: object = None
        self._batch_size: int | None = None
        self._hooks, self._optimizer_hooks = (StepHooks(trainer, Order.MEMORY) for _ in range(2))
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
    def is_planning(self) -> bool:
        return self.controller is not None and self.controller.is_planning

    def close(self) -> None:
        self._end_step()
        self._hooks.close()
        self._for_the_fit.close()
        self._drop_controller()

    def _note_compiling(self, *_: Any) -> None:
        """Notes compiling in the step. It finds compiled functions too, which the model does not show."""
        self._has_compiled |= self._step is not None and self._step.recording is not None

    def _drop_controller(self) -> None:
        self._optimizer_hooks.close()
        if self.controller is not None and self.controller.replanner.compiler_budget is not None:
            forget_compiled_code()
        self.controller = None

    @property
    def _in_trial(self) -> bool:
        """Whether Lightning's Tuner is running, which takes the callbacks away."""
        return memory_policy(self._trainer) is None

    @property
    def _in_search(self) -> bool:
        """Whether the trial is one of `Tuner.scale_batch_size`, which leaves no callback at all."""
        return not self._trainer.callbacks  # type: ignore[attr-defined]

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Opens the step's context. It stays open through backward, until `_finish_step`."""
        self._end_step()  # One that returned no loss, or failed before backward.
        batch = next(iter((*args, *kwargs.values())), None)
        batch = None if isinstance(batch, Iterator) else batch
        # The batch-size search tries each size as if training began with it.
        attempt = self._in_trial, shapes_in(batch) if self._in_search else None
        if attempt != self._attempt:
            self._attempt = attempt
            self._drop_controller()
        with self._refusal_as_the_tuner_expects():
            if self.controller is None:
                self._start(DryRun(self._trainer, batch, args, kwargs))
            assert self.controller is not None
            step = self.controller.begin(batch)
        if not self._in_trial and self.controller.plan is not None:
            self._results.plan = self.controller.plan
        if self.controller.is_planning:
            self._batch_size = evident_batch_size(batch, self._trainer)
        self._step, self._in_training_step = step, True
        try:
            step.__enter__()
            output = original(*args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        finally:
            self._in_training_step = False
        if not self._trainer.lightning_module.automatic_optimization:
            self._finish_step()
        elif output is None:
            self._end_step()
        return output

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_training_step:  # Manual optimization, where the step ends with `training_step`.
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        self._finish_step()
        return result

    def _optimizer_step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        step = self._step
        if step is None or not self._in_training_step:
            return original(optimizer, closure, *args, **kwargs)

        def recorded_closure() -> Any:
            with step.closure(optimizer):
                return closure()

        with step.optimizer_step():
            return original(optimizer, recorded_closure, *args, **kwargs)

    def _zero_grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with pause_recording():  # It comes between forward and backward, with an op for each weight.
            return original(*args, **kwargs)

    def _end_step(self) -> RecordedStep | None:
        step = self._step
        if step is not None:
            step.__exit__()
        self._step = None
        return step

    def _finish_step(self) -> None:
        step = self._end_step()
        if self._has_compiled:
            require(COMPILED_CHECKPOINTING)
        if step is not None and self.controller is not None:
            with self._refusal_as_the_tuner_expects():
                self.controller.finish(step)

    @contextmanager
    def _refusal_as_the_tuner_expects(self) -> Iterator[None]:
        try:
            yield
        except (BudgetError, MemoryError) as error:
            if not self._in_search:
                raise
            # Lightning's batch-size search knows a batch that is too large by these words alone.
            raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory. {error}") from None

    def _start(self, dry_run: DryRun) -> None:
        """Makes the controller at the first batch. It adopts a stored plan, and makes any dry runs."""
        request, trainer, model = self._request, self._trainer, self._trainer.lightning_module
        if is_compiled(model):
            require(COMPILED_CHECKPOINTING)
        context = TrainingContext(
            model,
            lambda: trainer.optimizers,
            has_buckets=isinstance(trainer.strategy.model, DistributedDataParallel),
            processes=max(1, trainer.world_size // trainer.num_nodes),
            can_measure=not has_torch_profiler(trainer),
        )
        limits = StepLimits(request.budget, not self._in_trial, self._in_search)
        listeners = () if self._in_trial else (self._on_plan, self._on_measured)
        self.controller = controller = Controller(limits, context, *listeners)
        self._optimizer_hooks.on(Point.ZERO_GRAD, self._zero_grad)
        self._batch_size = evident_batch_size(dry_run.batch, trainer)
        stored = self._stored_plan(dry_run.batch)
        if not self._in_trial:
            self._log.log_params(request.params())
        if stored is not None:
            controller.adopt(stored, fixed=stored is request.given)
            if stored.compiler_budget is not None:
                forget_compiled_code()
            if not self._in_trial:
                self._results.plan = stored
                plan_log.log_plan(self._log, stored, trainer.global_step)
        elif is_compiled(model) and not dry_run.unsupported_reason():
            fit_compiled_code(controller, dry_run)
        if request.verify and not self._in_trial:
            self._results.verification = verify(controller, dry_run)
            plan_log.report_verification(trainer, self._log, self._results.verification)

    def _stored_plan(self, batch: Any) -> CheckpointPlan | None:
        given, resumed, model = self._request.given, self._results.resumed, self._trainer.lightning_module
        if given is not None:
            check_made_for(given, model, shapes_in(batch))
            return given
        if resumed is None or self._in_trial or differences(resumed, model):
            return None
        if self._request.budget.fits_available_memory:  # That may be more or less now.
            assert self.controller is not None
            room = self.controller.headroom_for(batch).tightest()
            is_needless = resumed.activation_bytes < resumed.plain_activation_bytes <= room
            if is_needless or resumed.activation_bytes > room:
                return None
        return resumed

    def _on_plan(self, new: NewPlan) -> None:
        self._results.plan = new.plan
        plan_log.log_plan(self._log, new.plan, self._trainer.global_step, new)
        if self._batch_size and self._trainer.loggers and self._trainer.is_global_zero:
            plan_log.log_largest_batches(self._log, new, self._batch_size, self._trainer.global_step)

    def _on_measured(self, nbytes: int) -> None:
        self._log.log_metrics({"checkpoint/measured_activation_mib": nbytes / MIB}, self._trainer.global_step)
