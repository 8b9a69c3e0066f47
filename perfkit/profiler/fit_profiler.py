"""Measures one fit. A fault in here stops the measuring, never the training.

step                    starts the clock; `PhaseTimer` marks each phase from here on
 ├ batch_started        `BatchSizes` counts the batch; `StepSampler` may start a meter
 ├ batch_ended          `StepSampler` stops it
 └ _end_step            stops the clock
flush, about each second    reads the clock, and hands the finished steps to `StepLog`
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from perfkit.core.warn import WarnOnce
from perfkit.measure.step_clock import StepClock
from perfkit.profiler.batch_sizes import BatchSizes, ProfilerOptions
from perfkit.profiler.evaluation import EvaluationProfiler
from perfkit.profiler.phases import PhaseTimer
from perfkit.profiler.sampling import StepSampler
from perfkit.profiler.step_log import FitResults, StepLog
from perfkit.profiler.steps import WARM_UP_BATCHES, MeasuredBatch
from perfkit.tracking.spool import now_ms
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import evident_batch_size, takes_iterator
from perfkit.trainer.protocols import StepRunner, features_with_plans
from perfkit.trainer.run_params import devices_in_use, peak_tflops_of
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_RANKS_WITH_MODULES = 64  # More ranks' tables would take long to gather.


class FitProfiler:
    """Leads each batch of one fit through the profiler's parts. `StepProfiler` passes Lightning's hooks on.

    The methods that run for every batch catch their own faults, as a `with` block costs a microsecond.
    """

    def __init__(self, trainer: Trainer, options: ProfilerOptions) -> None:
        self._trainer, self._warn_once = trainer, WarnOnce()
        self._loop = trainer.fit_loop.epoch_loop
        self._measuring = True
        self._step: MeasuredBatch | None = None  # the one under way
        self._batches = 0  # begun in this fit
        self._may_have_changed = True  # the plan or the frozen layers, since the last batch
        self._features = features_with_plans(trainer)
        self._takes_iterator = takes_iterator(trainer.lightning_module)  # Its batch is known only afterwards.
        devices = devices_in_use(trainer)
        self._clock: StepClock[MeasuredBatch] = StepClock(devices)
        self._phases = PhaseTimer(self._clock)
        self._sizes = BatchSizes(
            options, lambda batch, shapes: evident_batch_size(batch, trainer, shapes), self._warn_on_rank_0
        )
        self._log = StepLog(trainer, options.log_every, self._give_up)
        self.validation = EvaluationProfiler(trainer, "validation", options, self._log.from_each_rank)
        self._hooks = StepHooks(trainer, Order.PROFILER)
        with self._giving_up_on_error():
            self._log.connect_ranks()
            self._hooks.on(Point.ADVANCE, self._run_step)
            self._sampler = StepSampler(trainer, devices, self._clock, self._warn_on_rank_0)
            self._peak_tflops = peak_tflops_of(trainer, devices, options.peak_tflops)
            self._stages_ms = _stage_timer(trainer)
            self._hooks.on(Point.LOG, torch.compiler.disable(self._sizes.on_log))
            self._phases.install(trainer)

    # A training batch.

    def _run_step(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        self._clock.begin()
        completed = False
        try:
            proceed(fetcher)
            completed = True
        finally:
            self._end_step(completed)
            if self._log.is_due(completed):
                self._flush()

    def batch_started(self, batch: Any) -> None:
        if not self._measuring:
            return
        try:
            loop, planning = self._loop, bool(self._features) and self._is_planning()
            if self._may_have_changed or loop.batch_idx == 0:
                self._may_have_changed = False
                self._sizes.forget_shapes()
                self._sampler.modules.note_model_state(self._features)
            steady = self._batches >= WARM_UP_BATCHES and not planning
            step = self._step = MeasuredBatch(loop.total_batch_idx + self._log.index_offset, steady)
            self._batches += 1
            if not self._takes_iterator:
                self._sizes.count(batch)
            self._sampler.begin(step, self._batches, batch, self._sizes, planning)
            self._phases.on_optimizer = self._set_in_optimizer if step.metered else None
        except Exception as error:
            self._give_up(error)

    def _set_in_optimizer(self, inside: bool) -> None:
        with self._giving_up_on_error():
            self._sampler.set_in_optimizer(inside)

    def batch_ended(self, batch: Any) -> None:
        if (step := self._step) is None or not self._measuring:
            return
        try:
            step.trained, step.peak_tflops = True, self._peak_tflops
            if self._takes_iterator:
                self._sizes.count(batch)
            if self._stages_ms:
                step.stages_ms = self._stages_ms()
            planning = self._may_have_changed = bool(self._features) and self._is_planning()
            self._sampler.end(step, self._batches, batch, self._sizes, planning)
            if self._batches == 1 and (size := self._sizes.samples()):
                self._log.log_batch_size(size)
        except Exception as error:
            self._give_up(error)

    def _end_step(self, completed: bool) -> None:
        step, self._step, sizes = self._step, None, self._sizes
        if not self._measuring:
            return
        try:
            if step is None or step.metered or not completed:
                self._sampler.abandon_step()
            # An exception in a later hook does not undo a batch that was trained on.
            if step and (completed or step.trained):
                step.samples, step.tokens, step.timestamp_ms = sizes.samples(), sizes.tokens, now_ms()
                if self._features and self._is_planning():
                    step.steady = False
                if step.samples is None:
                    sizes.warn_of_unknown_size()
                self._clock.end(step)
            else:
                self._clock.discard()
            sizes.end_step()
        except Exception as error:
            self._give_up(error)

    def _is_planning(self) -> bool:
        return any(feature.is_planning for feature in self._features)

    def _flush(self) -> None:
        self._read_clock(wait=False)  # Many steps at once cost far less than one each time.
        self._log.flush(measuring=self._measuring)

    def _read_clock(self, *, wait: bool) -> None:
        with self._giving_up_on_error():
            for step, parts in self._clock.finished(wait=wait) if self._measuring else ():
                step.parts = parts
                self._log.add(step)

    # A validation.

    def validation_started(self) -> None:
        self._flush()  # Validation may be long, and a kill during it should cost no training steps.
        self.validation.begin()

    def validation_ended(self, *, together: bool = True) -> None:
        self.validation.end(max(0, self._loop.total_batch_idx + self._log.index_offset), together=together)

    # The end.

    def finish(self, *, together: bool) -> FitResults:
        """Logs what is left, and returns the results. `together`: every rank is sure to be here too."""
        self.validation_ended(together=False)
        self._hooks.close()
        self._phases.remove()
        self._end_step(False)
        self._read_clock(wait=True)
        own = self._measure(self._own_results) or FitResults()
        if self._trainer.is_global_zero:
            own.summary |= self.validation.summary
        details = self._measure(lambda: self._sampler.details()) if together else None
        if together:
            self._flush()
        with self._giving_up_on_error():
            return replace(self._log.finish(own, together=together), details=details)
        return FitResults()

    def _own_results(self) -> FitResults:
        sampler = self._sampler
        sampler.finish()
        own = FitResults(sampler.figures, warnings=list(sampler.findings.values()))
        if self._trainer.global_rank < _RANKS_WITH_MODULES:
            own.modules, own.sampled_steps = sampler.modules.medians(wait=True)
        return own

    # Faults.

    def _measure(self, action: Callable[[], Any]) -> Any:
        """Returns the action's result, or None once measuring has stopped."""
        with self._giving_up_on_error():
            return action() if self._measuring else None

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._measuring = False
        with contextlib.suppress(Exception):
            self._sampler.abandon_step()
        self._warn_once(f"StepProfiler stopped measuring ({short_error(error)}). Training goes on.")

    def _warn_on_rank_0(self, message: str, topic: str | None = None) -> None:
        if self._trainer.is_global_zero:
            self._warn_once(message, topic)


def _stage_timer(trainer: Any) -> Callable[[], float | None] | None:
    """In a pipeline, returns a function for how long this rank's stages computed in the last batch."""
    return trainer.strategy.busy_ms if isinstance(trainer.strategy, StepRunner) else None
