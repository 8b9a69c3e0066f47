"""Turns measured batches into the points that are logged."""

from __future__ import annotations

from perfkit.profiler.steps import MeasuredBatch, keep_highest
from perfkit.tracking.run import Point

LOGGED_SINGLY = 1000
WINDOW_BATCHES = 100
WINDOW_MS = 5000  # So that a kill loses little of a run with slow steps.


class Series:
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
                or step.timestamp_ms - window[0].timestamp_ms + step.ms >= WINDOW_MS
            )
        if full:
            self.close_window()

    def close_window(self) -> None:
        """A window is shown by its median batch, whose parts add up to it, and by its maxima."""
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
