"""A fit's figures in a few numbers, kept in memory that does not grow with its length."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict

import numpy as np

from perfkit.measure.step_clock import PARTS
from perfkit.profiler.steps import MeasuredBatch, keep_highest, named_parts
from perfkit.report.statistics import Reservoir, median_interval

_SAMPLE_SIZE = 2048
_RANK_SAMPLE_SIZE = 256


class Summary:
    """Adds up a fit's batches into its `summary/*` metrics."""

    def __init__(self) -> None:
        self.last: MeasuredBatch | None = None
        self._batches = 0
        self._samples: int | None = 0
        self._clean = _Timings()
        # A fit too short to have clean steps is summed up by what it has, its first step last of all.
        self._unclean = _Timings()
        self._first = _Timings()
        self._steady_memory: dict[str, float] = {}
        self._latest_memory: dict[str, float] = {}
        self._highest_memory: dict[str, float] = {}

    def add(self, step: MeasuredBatch) -> None:
        if step.steady and not step.metered:
            self._clean.add(step)
        else:
            (self._unclean if self._batches else self._first).add(step)
        self.last = step
        self._batches += 1
        self._samples = (
            None if self._samples is None or step.samples is None else self._samples + step.samples
        )
        if step.memory:
            self._latest_memory |= step.memory
            keep_highest(self._highest_memory, step.memory)
            if step.steady:
                keep_highest(self._steady_memory, step.memory)

    @property
    def _timings(self) -> _Timings:
        return next((group for group in (self._clean, self._unclean) if group.sample.count), self._first)

    def mean_parts(self) -> dict[str, float]:
        """Returns each part's mean. Unlike medians, these add up, and show a loader that rarely stalls."""
        timings = self._timings
        totals = dict(zip(PARTS, timings.totals, strict=True))
        if timings.waiting_ms:
            totals |= {"forward": totals["forward"] - timings.waiting_ms, "waiting": timings.waiting_ms}
        return {part: ms / max(1, timings.sample.count) for part, ms in totals.items()}

    def history(self) -> list[tuple[int, float]]:
        return [(step.index, step.ms) for step in self._timings.sample.in_order()]

    def metrics(self) -> dict[str, float]:
        if not self._batches:
            return {}
        figures = self._timings.figures() | {f"{part}_mean_ms": ms for part, ms in self.mean_parts().items()}
        figures |= {"batches": self._batches, "steady_batches": self._clean.sample.count}
        if self._samples is not None:
            figures["samples"] = self._samples
        for key, value in (self._latest_memory | self._steady_memory).items():
            # The activation peak is what a budget is a share of, and that binds only once there is a plan.
            figures[key.removeprefix("memory/")] = value if "activation" in key else self._highest_memory[key]
            if key == "memory/peak_mib":
                figures["steady_peak_mib"] = value
        return {f"summary/{key}": float(value) for key, value in figures.items()}


class _Timings:
    def __init__(self) -> None:
        self.sample: Reservoir[MeasuredBatch] = Reservoir(_SAMPLE_SIZE)
        self.totals, self.waiting_ms = [0.0] * len(PARTS), 0.0
        self._ranks: dict[int, Reservoir[list[float]]] = defaultdict(lambda: Reservoir(_RANK_SAMPLE_SIZE))

    def add(self, step: MeasuredBatch) -> None:
        self.sample.add(dataclasses.replace(step, memory={}, rank_parts={}) if step.rank_parts else step)
        self.totals = list(map(operator.add, self.totals, step.parts))
        if step.stages_ms is not None:
            self.waiting_ms += step.waiting_ms
        for rank, parts in step.rank_parts.items():
            self._ranks[rank].add(parts)

    def figures(self) -> dict[str, float]:
        columns: dict[str, list[float]] = defaultdict(list)
        for step in self.sample.in_order():
            for key, value in (named_parts(step.parts) | step.throughput()).items():
                columns[key.removeprefix("throughput/")].append(value)
        figures = {
            "step_p95_ms": float(np.percentile(columns["step_ms"], 95)),
            "step_mean_ms": sum(self.totals) / self.sample.count,
        }
        for key, values in columns.items():
            figures[key] = float(np.median(values))
            if interval := median_interval(values):
                figures[f"{key}_low"], figures[f"{key}_high"] = interval
        for rank, sample in self._ranks.items():
            rows = [named_parts(parts, f"rank{rank}/") for parts in sample.in_order()]
            figures |= {key: float(np.median([row[key] for row in rows])) for key in rows[0]}
        return figures
