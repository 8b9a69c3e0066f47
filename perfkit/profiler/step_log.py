"""Turns measured batches into the points that are logged."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from perfkit.formats.step_profile import Finding, ModuleCost
from perfkit.profiler.advice.facts import StepDetails
from perfkit.profiler.module_schedule import slowest_of
from perfkit.profiler.ranks import Ranks, several_ranks
from perfkit.profiler.steps import MeasuredBatch, keep_highest
from perfkit.profiler.summary import Summary
from perfkit.tracking.run import Point
from perfkit.trainer.protocols import ranks_per_batch
from perfkit.trainer.run_log import RunLog

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

LOGGED_SINGLY = 1000
WINDOW_BATCHES = 100
WINDOW_MS = 5000  # So that a kill loses little of a run with slow steps.
_LOG_EVERY_S = 1.0
# A new trainer counts its batches from 0, even if its logger has seen an earlier fit.
_BATCHES_LOGGED: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Series:
    """Turns batches into points: one for each at first, and later one for each window of batches."""

    def __init__(self, log_every: int | None) -> None:
        self._log_every = log_every
        self._window: list[MeasuredBatch] = []
        self._points: list[Point] = []

    def add(self, step: MeasuredBatch) -> None:
        window = self._window
        window.append(step)
        if self._log_every:
            full = (step.index + 1) % self._log_every == 0
        else:
            full = (
                step.index < LOGGED_SINGLY
                or len(window) == WINDOW_BATCHES
                or step.timestamp_ms - window[0].timestamp_ms + sum(step.parts) >= WINDOW_MS
            )
        if full:
            self.close_window()

    def close_window(self) -> None:
        """Makes a point of the window's median batch, whose parts add up, and of its maxima."""
        window, self._window = self._window, []
        if not window:
            return
        last = window[-1]
        if len(window) == 1 and (
            self._log_every == 1 or (not self._log_every and last.index < LOGGED_SINGLY)
        ):
            metrics = last.time_metrics() | last.memory
        else:
            by_time = sorted(
                [step for step in window if not step.metered] or window, key=lambda step: step.ms
            )
            metrics = by_time[(len(by_time) - 1) // 2].time_metrics()
            metrics["time/step_max_ms"] = max(step.ms for step in window)
            for step in window:
                keep_highest(metrics, step.memory)
        self._points.append((last.timestamp_ms, last.index, metrics))

    def take(self) -> list[Point]:
        points, self._points = self._points, []
        return points


@dataclass
class FitResults:
    """What a fit's report is made from: one rank's share, or that of all ranks."""

    summary: dict[str, float] = field(default_factory=dict)
    last_batch: int = 0
    mean_parts: dict[str, float] = field(default_factory=dict)
    history: list[tuple[int, float]] = field(default_factory=list)  # batches and their milliseconds
    modules: list[ModuleCost] = field(default_factory=list)
    sampled_steps: int = 0  # that `modules` rests on
    warnings: list[Finding] = field(default_factory=list)
    details: StepDetails | None = None  # this rank's own, and only of a fit that came to its end


def latest_batch(trainer: Trainer) -> int:
    """Returns the last training batch that the trainer's run has seen, outside a fit."""
    with contextlib.suppress(TypeError):
        if logged := _BATCHES_LOGGED.get(trainer.logger):
            return logged - 1
    return max(0, trainer.fit_loop.epoch_loop.total_batch_idx)


class StepLog:
    """Gathers the measured batches of all ranks, logs them, and sums them up.

    With several ranks, all must call `flush`, `from_each_rank` and `finish` together.

    Attributes:
        index_offset: What to add to the trainer's count of batches, so that this fit's follow the logger's.
    """

    def __init__(
        self, trainer: Trainer, log_every: int | None, on_fault: Callable[[Exception], None]
    ) -> None:
        """`on_fault` is told when the other ranks cannot be reached."""
        self._trainer, self._log, self._on_fault = trainer, RunLog(trainer), on_fault
        self._series, self._summary = Series(log_every), Summary()
        self._ranks: Ranks | None = None
        self._flushed_at = time.monotonic()
        self.index_offset = 0
        with contextlib.suppress(TypeError):  # No logger, or one that cannot be a key.
            if trainer.ckpt_path is None:
                counted = trainer.fit_loop.epoch_loop.total_batch_idx + 1
                self.index_offset = max(0, _BATCHES_LOGGED.get(trainer.logger, 0) - counted)

    def connect_ranks(self) -> None:
        if several_ranks(self._trainer.world_size):
            self._ranks = Ranks(ranks_per_batch(self._trainer))

    def add(self, step: MeasuredBatch) -> None:
        if self._ranks:
            self._ranks.add(step)
        else:
            self._record(step)

    def is_due(self, completed: bool) -> bool:
        """Whether to flush. Call it once after each batch, since ranks go by their count."""
        if self._ranks:
            return completed and self._ranks.count_batch()
        return time.monotonic() > self._flushed_at + _LOG_EVERY_S

    def flush(self, *, measuring: bool) -> None:
        """Logs the batches so far. A rank that is no longer `measuring` still takes part."""
        self._flushed_at = time.monotonic()
        if self._ranks:
            try:
                for step in self._ranks.gather(measuring=measuring):
                    self._record(step)
            except Exception as error:
                self._lose_ranks(error)
        if points := self._series.take():
            self._log.log_points(points)

    def log_batch_size(self, size: int) -> None:
        self._log.log_params({"batch_size": size})

    def finish(self, own: FitResults, *, together: bool) -> FitResults:
        """Logs what is left and the summary. Unless `together`, it does without the other ranks."""
        shares = self.from_each_rank(own) if together else [own]
        for step in self._ranks.remainder() if self._ranks else ():
            self._record(step)
        self._series.close_window()
        self._log.log_points(self._series.take())
        if (last := self._summary.last) is None:
            return FitResults()
        results = self._merge(shares, last.index)
        self._log.log_metrics(results.summary, last.index)
        with contextlib.suppress(TypeError):
            _BATCHES_LOGGED[self._trainer.logger] = last.index + 1
        return results

    def _record(self, step: MeasuredBatch) -> None:
        self._series.add(step)
        self._summary.add(step)

    def from_each_rank(self, own: Any) -> list[Any]:
        if self._ranks:
            try:
                return self._ranks.collect(own)
            except Exception as error:
                self._lose_ranks(error)
        return [own]

    def _lose_ranks(self, error: Exception) -> None:
        self._ranks = None  # One is gone, which training will notice by itself.
        self._on_fault(error)

    def _merge(self, shares: list[FitResults], last_batch: int) -> FitResults:
        summary = self._summary
        merged = FitResults(summary.metrics(), last_batch, summary.mean_parts(), summary.history())
        for share in shares:
            keep_highest(merged.summary, share.summary)
        merged.modules = slowest_of([share.modules for share in shares], self._trainer.lightning_module)
        merged.sampled_steps = max(share.sampled_steps for share in shares)
        merged.warnings = list({one.topic: one for share in shares[::-1] for one in share.warnings}.values())
        if recompute_ms := max(sum(cost.recompute_ms for cost in share.modules) for share in shares):
            merged.summary["summary/recompute_ms"] = recompute_ms
        return merged
