"""Ties the controller to one call of `fit`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from perfkit._torch.compiler import forget_compiled_code, on_compiling
from perfkit._torch.features import COMPILED_CHECKPOINTING, require, why_too_old
from perfkit.errors import BudgetError, PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import unfragmented_heap
from perfkit.patches import Patches
from perfkit.runtime import compiler_budget
from perfkit.runtime.recompute.recording import ready_for_any_step, unseen
from perfkit.runtime.tensors import shapes_in
from perfkit.training.batches import evident_batch_size
from perfkit.training.checkpointing import plan_log
from perfkit.training.checkpointing.compiled import fit_compiled_code
from perfkit.training.checkpointing.controller import Controller, Planned, Setting
from perfkit.training.checkpointing.plans import check_made_for, differences
from perfkit.training.checkpointing.rehearsal import Rehearsal
from perfkit.training.checkpointing.step import Step
from perfkit.training.checkpointing.verification import Verification, verify
from perfkit.training.packages import from_each_package
from perfkit.training.run_log import RunLog

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from perfkit.training.callbacks.activation_checkpointing import ActivationCheckpointing


class Fit:
    """It wraps the strategy, because the Tuner's trials run without any callback."""

    def __init__(self, callback: ActivationCheckpointing, trainer: Trainer) -> None:
        self.controller: Controller | None = None
        self._callback, self._trainer = callback, trainer
        self._log = RunLog(trainer)
        self._step: Step | None = None
        self._in_training_step = False
        self._attempt: object = None
        self._batch_size: int | None = None
        self._patches, self._for_controller = Patches(), Patches()
        self._for_the_fit = ExitStack()
        self._for_the_fit.enter_context(ready_for_any_step())
        self._has_compiled = False
        if why_too_old(COMPILED_CHECKPOINTING):
            self._for_the_fit.enter_context(on_compiling(self._note_compiling))
        if callback._budget.fits_what_there_is:
            self._for_the_fit.enter_context(unfragmented_heap())
        if (pipeline := getattr(trainer.strategy, "pipeline", None)) is not None:
            from perfkit.training.strategies.pipeline.recompute import (
                StagePlans,
            )  # It imports torch's pipelining.

            pipeline.recompute = StagePlans(callback, pipeline, self._report)
            self._log.log_params(callback._budget.params() | ({"budget": "plan"} if callback._given else {}))
            return
        self._patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._patches.wrap(trainer.strategy, "backward", self._backward)
        self._patches.wrap(trainer.strategy, "optimizer_step", self._optimizer_step)

    def close(self) -> None:
        self._end_step()
        self._patches.undo()
        self._for_the_fit.close()
        self._drop_controller()

    def _note_compiling(self, *_: Any) -> None:
        """It finds compiled functions too, which no look at the model would."""
        self._has_compiled |= self._step is not None and self._step.recording is not None

    def _drop_controller(self) -> None:
        self._for_controller.undo()
        if self.controller is not None and self.controller.compiler is not None:
            forget_compiled_code()
        self.controller = None

    @property
    def _in_trial(self) -> bool:
        return self._callback not in self._trainer.callbacks  # type: ignore[attr-defined]

    @property
    def _in_search(self) -> bool:
        return not self._trainer.callbacks  # type: ignore[attr-defined]

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
                self._start(Rehearsal(self._trainer, args, kwargs, batch))
            assert self.controller is not None
            step = self.controller.begin(batch)
        if not self._in_trial and self.controller.plan is not None:
            self._callback._plan = self.controller.plan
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
        if self._in_training_step:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            self._end_step()
            raise
        self._finish_step()  # before the optimizer steps, so that a refusal finds the weights unchanged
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
        with unseen():  # It comes between forward and backward, with an op for each weight.
            return original(*args, **kwargs)

    def _end_step(self) -> Step | None:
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

    def _start(self, rehearsal: Rehearsal) -> None:
        callback, trainer, model = self._callback, self._trainer, self._trainer.lightning_module
        if compiler_budget.is_compiled(model):
            require(COMPILED_CHECKPOINTING)
        torch_profilers = from_each_package("profilers", "PyTorchProfiler")
        setting = Setting(
            model,
            lambda: trainer.optimizers,
            has_buckets=isinstance(trainer.strategy.model, DistributedDataParallel),
            processes=max(1, trainer.world_size // trainer.num_nodes),
            can_measure=not isinstance(trainer.profiler, torch_profilers),  # type: ignore[attr-defined]
        )
        self.controller = controller = Controller(callback._budget, setting)
        controller.insists_on_share, controller.insists_on_margin = not self._in_trial, self._in_search
        for optimizer in trainer.optimizers:
            self._for_controller.wrap(optimizer, "zero_grad", self._zero_grad)
        self._batch_size = evident_batch_size(rehearsal.batch, trainer)
        stored = self._stored_plan(rehearsal.batch)
        if not self._in_trial:
            controller.on_plan, controller.on_measured = self._on_plan, self._on_measured
            self._log.log_params(callback._budget.params() | ({"budget": "plan"} if callback._given else {}))
        if stored is not None:
            controller.adopt(stored, fixed=stored is callback._given)
            if stored.compiler_budget is not None:
                forget_compiled_code()
            if not self._in_trial:
                callback._plan = stored
                plan_log.log_plan(self._log, stored, trainer.global_step)
        elif compiler_budget.is_compiled(model) and not rehearsal.obstacle():
            fit_compiled_code(controller, rehearsal)
        if callback._verify and not self._in_trial:
            self._report(verify(controller, rehearsal))

    def _stored_plan(self, batch: Any) -> CheckpointPlan | None:
        given, resumed, model = self._callback._given, self._callback._resumed, self._trainer.lightning_module
        if given is not None:
            check_made_for(given, model, shapes_in(batch))
            return given
        if resumed is None or self._in_trial or differences(resumed, model):
            return None
        if self._callback._budget.fits_what_there_is:  # That may be more or less now.
            assert self.controller is not None
            room = self.controller.room_for(batch).tightest()
            is_needless = resumed.activation_bytes < resumed.plain_activation_bytes <= room
            if is_needless or resumed.activation_bytes > room:
                return None
        return resumed

    def _on_plan(self, planned: Planned) -> None:
        self._callback._plan = planned.plan
        plan_log.log_plan(self._log, planned.plan, self._trainer.global_step, planned)
        if self._batch_size and self._trainer.loggers and self._trainer.is_global_zero:
            plan_log.log_largest_batches(self._log, planned, self._batch_size, self._trainer.global_step)

    def _on_measured(self, nbytes: int) -> None:
        self._log.log_metrics({"checkpoint/measured_activation_mib": nbytes / MIB}, self._trainer.global_step)

    def _report(self, verification: Verification) -> None:
        self._callback._verification = verification
        self._log.log_metrics(verification.metrics(), self._trainer.global_step)
        self._trainer.print(verification)
        if verification.output_difference or verification.gradient_difference:
            warnings.warn(
                "The step gave other results with the checkpoint plan than without. On CUDA, set "
                "Trainer(deterministic=True) and verify again: two plain steps differ there too.",
                PerfkitWarning,
                stacklevel=2,
            )
