"""A fit's figures in a few numbers, kept in memory that does not grow with its length."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from perfkit.report.statistics import Reservoir, median_interval
from perfkit.training.profiling.steps import Step, keep_highest, named_parts

_SAMPLE_SIZE = 2048
_RANK_SAMPLE_SIZE = 256
Timing = tuple[list[float], int | None, int | None]  # parts, samples, tokens


class Summary:
    def __init__(self) -> None:
        self.last: Step | None = None
        self._batches = 0
        self._samples: int | None = 0
        self._clean = _Timings()
        # A fit too short to have clean steps is summed up by what it has, its first step last of all.
        self._unclean = _Timings()
        self._first = _Timings()
        self._steady_memory: dict[str, float] = {}
        self._latest_memory: dict[str, float] = {}

    def add(self, step: Step) -> None:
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
            if step.steady:
                keep_highest(self._steady_memory, step.memory)

    def metrics(self) -> dict[str, float]:
        if not self._batches:
            return {}
        timings = next(group for group in (self._clean, self._unclean, self._first) if group.sample.count)
        figures = timings.figures() | {"batches": self._batches, "steady_batches": self._clean.sample.count}
        if self._samples is not None:
            figures["samples"] = self._samples
        for key, value in (self._latest_memory | self._steady_memory).items():
            figures[key.removeprefix("memory/")] = value
        return {f"summary/{key}": float(value) for key, value in figures.items()}


class _Timings:
    def __init__(self) -> None:
        self.sample: Reservoir[Timing] = Reservoir(_SAMPLE_SIZE)
        self._total_ms = 0.0
        self._ranks: dict[int, Reservoir[list[float]]] = defaultdict(lambda: Reservoir(_RANK_SAMPLE_SIZE))

    def add(self, step: Step) -> None:
        self.sample.add((step.parts, step.samples, step.tokens))
        self._total_ms += step.ms
        for rank, parts in step.rank_parts.items():
            self._ranks[rank].add(parts)

    def figures(self) -> dict[str, float]:
        columns: dict[str, list[float]] = defaultdict(list)
        for parts, samples, tokens in self.sample.in_order():
            row = named_parts(parts)
            for key, count in (("samples_per_s", samples), ("tokens_per_s", tokens)):
                if count is not None and row["step_ms"]:
                    row[key] = count * 1000 / row["step_ms"]
            for key, value in row.items():
                columns[key].append(value)
        figures = {
            "step_p95_ms": float(np.percentile(columns["step_ms"], 95)),
            "step_mean_ms": self._total_ms / self.sample.count,
        }
        for key, values in columns.items():
            figures[key] = float(np.median(values))
            if interval := median_interval(values):
                figures[f"{key}_low"], figures[f"{key}_high"] = interval
        for rank, sample in self._ranks.items():
            rows = [named_parts(parts, f"rank{rank}/") for parts in sample.in_order()]
            figures |= {key: float(np.median([row[key] for row in rows])) for key in rows[0]}
        return figures
