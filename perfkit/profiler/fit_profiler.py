"""Measures one fit. A fault in here stops the measuring, never the training."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from perfkit.core.interrupts import uninterrupted
from perfkit.errors import PerfkitWarning
from perfkit.formats.sizes import MIB
from perfkit.formats.step_profile import Finding, ModuleCost
from perfkit.measure.step_clock import PAUSED, StepClock
from perfkit.profiler.flop_model import BatchShape
from perfkit.profiler.memory import StepMemory, ValidationMemory
from perfkit.profiler.memory_growth import GrowthWatch
from perfkit.profiler.module_schedule import ModuleProfileSchedule, slowest_of
from perfkit.profiler.peak_rate import peak_tflops_of
from perfkit.profiler.phases import Phases
from perfkit.profiler.ranks import Ranks, several_ranks
from perfkit.profiler.report.findings import growth_finding, retries_finding
from perfkit.profiler.series import Series
from perfkit.profiler.steps import WARM_UP_BATCHES, MeasuredBatch, keep_highest
from perfkit.profiler.summary import Summary
from perfkit.tracking.spool import now_ms
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import collated_shapes, evident_batch_size
from perfkit.trainer.protocols import features_with_plans, ranks_share_batch
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.run_params import devices_in_use

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Counter = Callable[[Any], int]
_LOG_EVERY_S = 1.0
_RANKS_SURVEYED = 64
# A new trainer counts its batches from 0, even if its logger has seen an earlier fit.
_BATCHES_LOGGED: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    log_every: int | None
    batch_size_fn: Counter | None
    length_fn: Counter | None
    peak_tflops: float | None


@dataclass
class Results:
    summary: dict[str, float] = field(default_factory=dict)
    last_batch: int = 0
    mean_parts: dict[str, float] = field(default_factory=dict)
    history: list[tuple[int, float]] = field(default_factory=list)
    modules: list[ModuleCost] = field(default_factory=list)
    surveys: int = 0
    warnings: list[Finding] = field(default_factory=list)


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: FitProfiler, *args: Any) -> None:
        if self.measuring:
            try:
                method(self, *args)
            except Exception as error:
                self.give_up(error)

    return guarded


class FitProfiler:
    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._trainer, self._log = trainer, RunLog(trainer)
        self._batch_size_fn, self._length_fn = options.batch_size_fn, options.length_fn
        self._series, self._summary = Series(options.log_every), Summary()
        self._ranks: Ranks | None = None
        self._pipeline = getattr(trainer.strategy, "pipeline", None)
        self._step: MeasuredBatch | None = None
        self._batches = 0
        self._trained = False
        self._evident_size: int | None = None
        self._logged_sizes: set[int] = set()
        self._logged_at = time.monotonic()
        self._said: set[str] = set()
        self.measuring, self.watches_optimizer = True, False
        devices = devices_in_use(trainer)
        self._clock: StepClock[MeasuredBatch] = StepClock(devices)
        self._memory = StepMemory(trainer, devices)
        self._validation = ValidationMemory(trainer, devices, blocked=self._memory.blocked)
        self._surveys = ModuleProfileSchedule(trainer, devices, may_count=not self._memory.blocked)
        # Of the latest batch. Most are shaped like the one before, and a step may be short.
        self._shapes: list[tuple[int, ...]] | None = None
        self._shape, self._elements = BatchShape((), None), 0
        self._may_have_changed = True
        self._figures: dict[str, float] = {}  # For the summary, beside those of the steps.
        self._warnings: dict[str, Finding] = {}
        self._phases = Phases(trainer, self._clock, self)
        self._begin(devices, options.peak_tflops)

    @_harmless
    def _begin(self, devices: list[torch.device], peak_tflops: float | None) -> None:
        trainer = self._trainer
        self._loop = trainer.fit_loop.epoch_loop
        if several_ranks(trainer.world_size):
            self._ranks = Ranks(ranks_share_batch(trainer))
        self._growth = GrowthWatch(devices)
        self._peak_tflops = peak_tflops_of(trainer, devices, peak_tflops)
        self._planners = features_with_plans(trainer)
        # If training_step takes the loader's iterator, its batch is known only afterwards.
        self._fetches_by_itself = hasattr(trainer.fit_loop._data_fetcher, "iterator_wrapper")
        self._index_offset = 0
        with contextlib.suppress(TypeError):  # No logger, or one that cannot be a key.
            if trainer.ckpt_path is None:
                self._index_offset = max(
                    0, _BATCHES_LOGGED.get(trainer.logger, 0) - self._loop.total_batch_idx - 1
                )
        self._phases.install()

    @_harmless
    def batch_started(self, batch: Any) -> None:
        planning = self._is_planning()
        steady = self._batches >= WARM_UP_BATCHES and not planning
        if self._may_have_changed or self._loop.batch_idx == 0:
            self._may_have_changed, self._shapes = False, None  # A new epoch may have a new loader.
            self._surveys.note_regime(self._planners)
        step = self._step = MeasuredBatch(self._loop.total_batch_idx + self._index_offset, steady)
        self._batches += 1
        self._trained = False
        if not self._fetches_by_itself:
            self._count(step, batch)
        self._memory.begin()
        if self._memory.is_due(self._elements, steady):
            self._clock.enter(PAUSED)
            with uninterrupted():
                self._memory.start_meter(batch)
            self._clock.leave()
            step.metered = self._memory.meter is not None
        if steady and not step.metered and self._batches == WARM_UP_BATCHES + 1:
            self._warn_once("Another torch profiler is running, so StepProfiler cannot measure exact memory.")
        if not (step.metered or planning) and self._surveys.is_due(self._batches, self._shape):
            self._clock.enter(PAUSED)
            with uninterrupted():
                self._surveys.start(self._batches, batch)
            self._clock.leave()
            step.metered = self._surveys.running is not None
        self.watches_optimizer = step.metered

    @_harmless
    def batch_ended(self, batch: Any) -> None:
        if (step := self._step) is None:
            return
        self._trained = True
        if self._fetches_by_itself:
            self._count(step, batch)
        self._may_have_changed = self._is_planning()
        if self._pipeline is not None and self._pipeline.last_step is not None:
            step.stages_ms = self._pipeline.last_step.rank_ms[self._trainer.global_rank]
        if step.metered:
            self._clock.enter(PAUSED)
            with uninterrupted():
                self._surveys.end(None if self._may_have_changed else self._shape)
                step.memory = self._memory.end()
            self._clock.leave()
        else:
            step.memory = self._memory.end()
        if self._memory.unreported:
            self._warn_once(
                f"The allocator of {min(self._memory.unreported)} does not report to torch's profiler, so "
                "StepProfiler adds up the sizes of the tensors that backward needs. That is a lower bound."
            )
        step.flops, step.peak_tflops = self._surveys.flop_model.flops(self._shape), self._peak_tflops
        if step.steady and self._batches >= self._growth.due_batch and not self._growth.found:
            self._growth.look(self._batches, batch)
            self._tell_of_growth()
        if retries := step.memory.get("memory/allocator_retries"):
            self._warn_of(retries_finding(int(retries)))
        if self._batches == 1 and (size := self._samples(step)):
            self._log.log_params({"batch_size": size})

    def validation_started(self) -> None:
        self.flush()  # Validation may be long, and a kill during it should cost no training steps.
        self._begin_validation()

    @_harmless
    def _begin_validation(self) -> None:
        self._validation.begin()

    @_harmless
    def validation_batch_started(self, batch: Any, loader: int) -> None:
        self._validation.batch_started(batch, sum(map(math.prod, collated_shapes(batch))), loader)

    @_harmless
    def validation_batch_ended(self) -> None:
        self._validation.batch_ended()

    def validation_ended(self) -> None:
        """With several ranks, all must call this together."""
        peaks: list[float | None] = []
        self._read_validation(peaks)
        if known := [peak for own in self._from_each_rank(peaks) for peak in own if peak]:
            batch = max(0, self._loop.total_batch_idx + self._index_offset)
            self._log.log_metrics({"memory/validation_peak_mib": max(known)}, batch)
            keep_highest(self._figures, {"summary/validation_peak_mib": max(known)})

    @_harmless
    def _read_validation(self, peaks: list[float | None]) -> None:
        peaks.append(self._validation.peak_mib())

    def optimizer_works(self, works: bool) -> None:
        if survey := self._surveys.running:
            survey.set_aside(works)
        if meter := self._memory.meter:
            try:
                meter.begin_optimizer() if works else meter.end_optimizer()
            except Exception as error:
                self.give_up(error)

    def logged_batch_size(self, size: Any) -> None:
        if not isinstance(size, torch.Tensor) or size.is_cpu:  # Reading any other would stall its device.
            with contextlib.suppress(Exception):
                self._logged_sizes.add(operator.index(size))

    def step_ended(self, completed: bool) -> None:
        self._close_step(completed)
        if self._ranks:
            if completed and self._ranks.count_batch():
                self.flush()
        elif time.monotonic() > self._logged_at + _LOG_EVERY_S:
            self.flush()

    @_harmless
    def _close_step(self, completed: bool) -> None:
        step, self._step = self._step, None
        if step is None or step.metered or not completed:
            self._surveys.end(None)
            self._memory.abandon()
        # An exception in a later hook does not undo a batch that was trained on.
        if step and (completed or self._trained):
            step.samples, step.timestamp_ms = self._samples(step), now_ms()
            step.steady = step.steady and not self._is_planning()
            if step.samples is None and self._batch_size_fn is None:
                self._warn_once(
                    "StepProfiler cannot tell the size of a batch, so it leaves out the throughput. "
                    "Give it batch_size_fn=, or pass batch_size= to self.log."
                )
            self._clock.end(step)
        else:
            self._clock.discard()
        self._logged_sizes.clear()

    def flush(self) -> None:
        """With several ranks, all must call this together."""
        self._logged_at = time.monotonic()
        self._read_clock(False)  # Many steps at once cost far less than one each time.
        if self._ranks:
            try:
                self._take(self._ranks.gather(measuring=self.measuring))
            except Exception as error:  # A rank is gone, which training will notice by itself.
                self._ranks = None
                self.give_up(error)
        if points := self._series.take():
            self._log.log_points(points)

    def _from_each_rank(self, own: Any) -> list[Any]:
        if self._ranks:
            try:
                return self._ranks.collect(own)
            except Exception as error:
                self._ranks = None
                self.give_up(error)
        return [own]

    def finish(self, *, together: bool) -> Results:
        """Logs what is left, and the summary. `together`: every rank is sure to be here too."""
        self._phases.remove()
        self._close_step(False)
        self.validation_batch_ended()
        self._read_clock(True)
        own = Results()
        self._conclude(own)
        if together:
            self.flush()
        everyones: list[Results] = self._from_each_rank(own) if together else [own]
        try:
            if self._ranks:
                self._take(self._ranks.remainder())
            self._series.close_window()
            self._log.log_points(self._series.take())
            results = self._merge(everyones)
            if last := self._summary.last:
                results.last_batch = last.index
                self._log.log_metrics(results.summary, last.index)
                with contextlib.suppress(TypeError):
                    _BATCHES_LOGGED[self._trainer.logger] = last.index + 1
        except Exception as error:
            self.give_up(error)
            return Results()
        return results

    @_harmless
    def _conclude(self, own: Results) -> None:
        self._growth.judge()
        self._tell_of_growth()
        own.summary, own.warnings = self._figures, list(self._warnings.values())
        if self._trainer.global_rank < _RANKS_SURVEYED:
            own.modules, own.surveys = self._surveys.modules(wait=True)

    def _merge(self, everyones: list[Results]) -> Results:
        summary = self._summary
        if summary.last is None:
            return Results()
        merged = Results(summary.metrics(), 0, summary.mean_parts(), summary.history())
        for own in everyones:
            keep_highest(merged.summary, own.summary)
        merged.modules = slowest_of([own.modules for own in everyones], self._trainer.lightning_module)
        merged.surveys = max(own.surveys for own in everyones)
        merged.warnings = list({one.topic: one for own in everyones[::-1] for one in own.warnings}.values())
        if recompute_ms := max(sum(cost.recompute_ms for cost in own.modules) for own in everyones):
            merged.summary["summary/recompute_ms"] = recompute_ms
        return merged

    def _tell_of_growth(self) -> None:
        if growth := self._growth.found:
            self._figures["summary/growth_mib_per_step"] = growth.bytes_per_step / MIB
            rank = f" of rank {self._trainer.global_rank}" if self._trainer.world_size > 1 else ""
            self._warn_of(growth_finding(growth.device + rank, growth.bytes_per_step, growth.steps))

    def _warn_of(self, finding: Finding) -> None:
        self._warnings[finding.topic] = finding
        self._warn_once(str(finding), finding.topic, any_rank=True)

    def give_up(self, error: Exception) -> None:
        self.measuring = False
        for stop in (lambda: self._surveys.end(None), self._memory.abandon, self._validation.batch_ended):
            with contextlib.suppress(Exception):
                stop()
        self._warn_once(
            f"StepProfiler stopped measuring ({short_error(error)}). Training goes on.", any_rank=True
        )

    @_harmless
    def _read_clock(self, wait: bool) -> None:
        for step, parts in self._clock.finished(wait=wait):
            step.parts = parts
            if self._ranks:
                self._ranks.add(step)
            else:
                self._take([step])

    def _take(self, steps: list[MeasuredBatch]) -> None:
        for step in steps:
            self._series.add(step)
            self._summary.add(step)

    def _is_planning(self) -> bool:
        return bool(self._planners) and any(planner.is_planning for planner in self._planners)

    def _count(self, step: MeasuredBatch, batch: Any) -> None:
        if (shapes := collated_shapes(batch)) != self._shapes:
            self._shapes, self._elements = shapes, sum(map(math.prod, shapes))
            self._evident_size = evident_batch_size(batch, self._trainer, shapes)
            self._shape = BatchShape(tuple(shapes), self._evident_size)
        if self._batch_size_fn:
            step.samples = self._ask(self._batch_size_fn, "batch_size_fn", batch)
            self._shape = BatchShape(self._shape.shapes, step.samples)
        if self._length_fn:
            step.tokens = self._ask(self._length_fn, "length_fn", batch)

    def _samples(self, step: MeasuredBatch) -> int | None:
        if self._batch_size_fn:
            return step.samples
        # Different values weight different metrics, and leave open which is the batch's size.
        return next(iter(self._logged_sizes)) if len(self._logged_sizes) == 1 else self._evident_size

    def _ask(self, function: Counter, name: str, batch: Any) -> int | None:
        try:
            answer = function(batch)
            if (count := int(answer)) != answer or count < 0:
                raise ValueError(f"it returned {answer!r:.40}, which is no count")
        except Exception as error:
            self._warn_once(
                f"{name} failed ({short_error(error)}), so StepProfiler leaves out its throughput.", name
            )
            return None
        return count

    def _warn_once(self, message: str, topic: str | None = None, *, any_rank: bool = False) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            if any_rank or self._trainer.is_global_zero:
                warnings.warn(message, PerfkitWarning, stacklevel=2)
