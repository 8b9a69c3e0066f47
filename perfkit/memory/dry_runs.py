"""The dry runs in which a step is traced and checked, so that a limit holds from the first real step."""

from __future__ import annotations

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from perfkit._torch.autograd import wrap_backward
from perfkit._torch.dispatch import OpOverload, TransparentMode
from perfkit.core.oom import is_out_of_memory
from perfkit.core.optimizers import weights_of
from perfkit.core.storages import can_copy_on_write, dense, distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.memory_plan import Mix
from perfkit.measure.memory import bytes_by_device
from perfkit.memory.controller import Controller
from perfkit.memory.outer_state import OuterState
from perfkit.memory.survey import Survey
from perfkit.memory.techniques.tiled_loss.deferred import DeferredTensor
from perfkit.memory.techniques.tiled_loss.projections import DeferredProjections, deferring
from perfkit.microbatch.forward import WrittenWeights
from perfkit.microbatch.slicing import rows_of
from perfkit.patches import Patches
from perfkit.recompute import ops
from perfkit.recompute.checked import ReplayMismatch
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tracer import TracingTape
from perfkit.trainer.dry_run import DryRun, StepWatcher, Watcher, undone
from perfkit.trainer.step_hooks import StepHooks

_MOST_DRY_RUNS = 8
MOST_MICROBATCHES = 32


class LeanDryRun(DryRun):
    """A dry run that adds little to the step's memory: each gradient is freed as soon as it is whole."""

    def __init__(self, trainer: Any, batch: Any, args: tuple[Any, ...], outer: OuterState) -> None:
        super().__init__(trainer, batch, args)
        self.module, self._outer, self._mix = self._model, outer, Mix()
        self._projections: DeferredProjections | None = None
        self._returned_bytes = Counter[str]()
        self._guard: AbstractContextManager[Any] = nullcontext()

    def unsupported_reason(self) -> str | None:
        if self._outer.takes_from_an_iterator:
            return "training_step may take items from an iterator that the module does not hold"
        return super().unsupported_reason()

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    def ordinary(self) -> DryRun:
        """Returns a dry run that keeps its gradients."""
        return DryRun(self._trainer, self.batch, self._args)

    def under(self, mix: Mix) -> LeanDryRun:
        """Returns the dry run of the first micro-batch, or of the whole batch, with the mix's tiled loss."""
        other = copy.copy(self)
        other._mix = mix
        if mix.microbatch_rows is not None:
            other.batch = rows_of(self.batch, slice(mix.microbatch_rows))
            other._args = other.batch, *self._args[1:]
        return other

    def run_with(self, watcher: Watcher, projections: DeferredProjections | None) -> Watcher:
        self._projections = projections
        try:
            self.run(lambda: watcher)
        finally:
            self._projections = None
        if isinstance(watcher, RecordedStep):
            watcher.returned_bytes = self._returned_bytes
        return watcher

    def run_under_its_mix(self, step: RecordedStep) -> RecordedStep:
        return self.run_with(step, deferring(self._mix.tiled_loss))

    def on(self, batch: Any) -> Any:
        """Calls `training_step` on another batch."""
        return self._model.training_step(batch, *self._args[1:])

    def after_skipped_update(self, optimizer: Optimizer) -> None:
        for weight in weights_of(optimizer):
            _drop_gradient(weight)

    def kind_of(self, watcher: StepWatcher) -> Hashable:
        return self._mix.microbatch_rows, str(self._mix.tiled_loss), isinstance(watcher, RecordedStep)

    def outer_state_restored(self) -> ExitStack:
        stack = ExitStack()
        for restore in self._outer.restorers():
            stack.callback(restore)
        return stack

    @contextmanager
    def undone(self) -> Iterator[StepHooks]:
        weights = list(self._model.parameters())
        # Weights that are mapped from a file cannot be copied on write, and a copy could be the peak.
        is_guarded = any(
            s.device.type == "cpu" and not can_copy_on_write(s) for s in distinct_storages(weights)
        )
        with ExitStack() as stack:
            stack.enter_context(self.outer_state_restored())
            kind = self._trainer.strategy.root_device.type
            if torch.amp.is_autocast_available(kind):  # Under DDP, this may be inside the precision context.
                stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.clear_autocast_cache)
            hooks = stack.enter_context(
                undone(self._trainer, self.batch, writes_weights=False if is_guarded else None)
            )
            self._guard = nullcontext()
            if is_guarded:
                stack.callback((written := WrittenWeights(weights)).rewind)
                self._guard = _WriteGuard(written)
            yield hooks

    def forward_and_backward(self, *, keeps_outputs: bool) -> Any:
        projections, inner_passes = self._projections, list[bool]()

        def note_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            inner_passes.append(True)
            return run(*args, **kwargs)

        with ExitStack() as stack:
            wrap_backward(patches := Patches(), note_backward)
            stack.callback(patches.undo)
            for context in (self._trainer.precision_plugin.train_step_context(), self._guard, projections):
                stack.enter_context(context or nullcontext())
            output = self._model.training_step(*self._args)
        torch.clear_autocast_cache()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._model.automatic_optimization and loss is not None:
            with ExitStack() as hooks:
                for weight in self._model.parameters():
                    if weight.requires_grad and weight.is_leaf and dense(weight) is not None:
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
                loss.backward()
        if projections is not None:
            projections.tiling.before_update()
        self._returned_bytes = _new_bytes(output, (self.batch, *self._model.parameters()))
        # A lean trace makes its gradients up, so neither they nor what follows from them can be compared.
        self._model.zero_grad()
        return None if inner_passes else loss


def _new_bytes(output: Any, old: Any) -> Counter[str]:
    tensors = (each.computed() if type(each) is DeferredTensor else each for each in tensors_in(output))
    known = set(distinct_storages(tensors_in(old)))
    return bytes_by_device(storage for storage in distinct_storages(tensors) if storage not in known)


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


class _WriteGuard(TransparentMode):
    def __init__(self, written: WrittenWeights) -> None:
        super().__init__()
        self._written = written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and (info := ops.describe(func)).writes:
            self._written.save(list(info.written(args, kwargs)))
        return func(*args, **kwargs)


def survey_of(
    dry_run: LeanDryRun, rows: int | None, exact: bool = False, tiles_projections: bool | None = None
) -> tuple[Survey, float]:
    """Returns a survey of a few rows, and their share of the batch. With None, no product is deferred."""

    def surveyed(run: LeanDryRun) -> Survey:
        survey = Survey(run.module, run.batch, exact, bool(tiles_projections))
        return run.run_with(survey, None if tiles_projections is None else survey.projections())

    fewest = math.ceil((rows or 1) / MOST_MICROBATCHES)
    for few in (size for size in sorted({fewest, max(fewest, 2)}) if rows and size < rows):
        try:
            with warnings.catch_warnings(action="ignore"):
                return surveyed(dry_run.under(Mix(microbatch_rows=few))), few / (rows or 1)
        except Exception as error:  # Batch norm needs two rows, and a step may insist on the batch's size.
            if is_out_of_memory(error):
                raise
    return surveyed(dry_run.under(Mix())), 1.0


def had_backward(step: RecordedStep) -> bool:
    return not isinstance(step.tape, TracingTape) or bool(step.tape.log.nodes)


def settle(controller: Controller, dry_run: LeanDryRun, in_lockstep: bool = False) -> bool:
    """Traces and checks this batch until its real step need do neither. Returns whether that took a dry run.

    With `in_lockstep`, all ranks make as many, since the step communicates.
    """
    controller.expect_new_batch()
    for count in range(_MOST_DRY_RUNS):
        is_needed = controller.needs_dry_run(dry_run.batch)
        if not (dry_run.max_over_ranks(float(is_needed)) if in_lockstep else is_needed):
            return count > 0
        step = controller.begin(dry_run.batch, is_dry=True)
        try:
            controller.finish(dry_run.run_under_its_mix(step))
        except ReplayMismatch as mismatch:
            if in_lockstep or not controller.cache.never_replay(mismatch.output):
                raise
            controller.expect_new_batch()
            return settle(controller, dry_run)
        if not in_lockstep and not had_backward(step):
            break
    return True
