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
from typing import TYPE_CHECKING, Any

import torch

from perfkit.errors import PerfkitWarning
from perfkit.measure.step_clock import PAUSED, StepClock
from perfkit.tracking.spool import now_ms
from perfkit.tracking.store import brief
from perfkit.training.batches import collated_shapes, evident_batch_size
from perfkit.training.profiling.memory import StepMemory
from perfkit.training.profiling.phases import Phases
from perfkit.training.profiling.ranks import Ranks, several_ranks
from perfkit.training.profiling.series import Series
from perfkit.training.profiling.steps import WARM_UP_BATCHES, Step
from perfkit.training.profiling.summary import Summary
from perfkit.training.run_log import RunLog
from perfkit.training.run_params import devices_in_use

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

Counter = Callable[[Any], int]
_LOG_EVERY_S = 1.0
# A new trainer counts its batches from 0, even if its logger has seen an earlier fit.
_BATCHES_LOGGED: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _harmless(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: Recording, *args: Any) -> None:
        if self.measuring:
            try:
                method(self, *args)
            except Exception as error:
                self.give_up(error)

    return guarded


class Recording:
    def __init__(
        self,
        trainer: Trainer,
        log_every: int | None,
        batch_size_fn: Counter | None,
        length_fn: Counter | None,
    ) -> None:
        self._trainer, self._log = trainer, RunLog(trainer)
        self._batch_size_fn, self._length_fn = batch_size_fn, length_fn
        self._series, self._summary = Series(log_every), Summary()
        self._ranks = Ranks() if several_ranks(trainer.world_size) else None
        self._step: Step | None = None
        self._batches = 0
        self._trained = False
        self._evident_size: int | None = None
        self._logged_sizes: set[int] = set()
        self._logged_at = time.monotonic()
        self._said: set[str] = set()
        self.measuring = True
        devices = devices_in_use(trainer)
        self._clock: StepClock[Step] = StepClock(devices)
        self._memory = StepMemory(trainer, devices)
        self._phases = Phases(trainer, self._clock, self)
        self._begin()

    @_harmless
    def _begin(self) -> None:
        trainer = self._trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._planners = [callback for callback in trainer.callbacks if hasattr(callback, "_planning")]  # type: ignore[attr-defined]
        self._index_offset = 0
        with contextlib.suppress(TypeError):  # No logger, or one that cannot be a key.
            if trainer.ckpt_path is None:
                self._index_offset = max(
                    0, _BATCHES_LOGGED.get(trainer.logger, 0) - self._loop.total_batch_idx - 1
                )
        self._phases.install()

    @_harmless
    def batch_started(self, batch: Any) -> None:
        steady = self._batches >= WARM_UP_BATCHES and not self._is_planning()
        step = self._step = Step(self._loop.total_batch_idx + self._index_offset, steady)
        self._batches += 1
        self._trained = False
        shapes = collated_shapes(batch)
        if not self._fetches_by_itself():
            self._count(step, batch, shapes)
        self._memory.begin()
        if self._memory.is_due(sum(map(math.prod, shapes)), steady):
            self._clock.enter(PAUSED)
            self._memory.start_meter(batch)
            self._clock.leave()
            step.metered = self._memory.meter is not None
        if steady and not step.metered and self._batches == WARM_UP_BATCHES + 1:
            self._warn_once("Another torch profiler is running, so StepProfiler cannot measure exact memory.")

    @_harmless
    def batch_ended(self, batch: Any) -> None:
        if (step := self._step) is None:
            return
        self._trained = True
        if step.metered:
            self._clock.enter(PAUSED)
        step.memory = self._memory.end()
        if step.metered:
            self._clock.leave()
        if self._fetches_by_itself():
            self._count(step, batch, collated_shapes(batch))
        if self._batches == 1 and (size := self._samples(step)):
            self._log.log_params({"batch_size": size})

    def optimizer_works(self, works: bool) -> None:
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

    def finish(self, *, together: bool) -> dict[str, float]:
        """Logs what is left, and the summary. `together`: every rank is sure to be here too."""
        self._phases.remove()
        self._close_step(False)
        self._read_clock(True)
        if together:
            self.flush()
        try:
            if self._ranks:
                self._take(self._ranks.remainder())
            self._series.close_window()
            self._log.log_points(self._series.take())
            summary = self._summary.metrics()
            if last := self._summary.last:
                self._log.log_metrics(summary, last.index)
                with contextlib.suppress(TypeError):
                    _BATCHES_LOGGED[self._trainer.logger] = last.index + 1
        except Exception as error:
            self.give_up(error)
            return {}
        return summary

    def give_up(self, error: Exception) -> None:
        self.measuring = False
        with contextlib.suppress(Exception):
            self._memory.abandon()
        self._warn_once(f"StepProfiler stopped measuring ({brief(error)}). Training goes on.", any_rank=True)

    @_harmless
    def _read_clock(self, wait: bool) -> None:
        for step, parts in self._clock.finished(wait=wait):
            step.parts = parts
            if self._ranks:
                self._ranks.add(step)
            else:
                self._take([step])

    def _take(self, steps: list[Step]) -> None:
        for step in steps:
            self._series.add(step)
            self._summary.add(step)

    def _is_planning(self) -> bool:
        return any(planner._planning for planner in self._planners)

    def _fetches_by_itself(self) -> bool:
        """Whether training_step takes the loader's iterator, so that its batch is known only afterwards."""
        return hasattr(self._trainer.fit_loop._data_fetcher, "iterator_wrapper")

    def _count(self, step: Step, batch: Any, shapes: list[tuple[int, ...]]) -> None:
        if self._batch_size_fn:
            step.samples = self._ask(self._batch_size_fn, "batch_size_fn", batch)
        else:
            self._evident_size = evident_batch_size(batch, self._trainer, shapes)
        if self._length_fn:
            step.tokens = self._ask(self._length_fn, "length_fn", batch)

    def _samples(self, step: Step) -> int | None:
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
                f"{name} failed ({brief(error)}), so StepProfiler leaves out its throughput.", name
            )
            return None
        return count

    def _warn_once(self, message: str, topic: str | None = None, *, any_rank: bool = False) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            if any_rank or self._trainer.is_global_zero:
                warnings.warn(message, PerfkitWarning, stacklevel=2)
