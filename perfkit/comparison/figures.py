"""The figures of several runs, a column each, and their order."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perfkit.comparison.learning import learning_of
from perfkit.errors import PerfkitError
from perfkit.report.runs import (
    MEMORY,
    PARTS,
    THROUGHPUT,
    Estimate,
    RunRecord,
    batches_differ,
    frontier,
    loss_key,
    number,
    ratio,
    ratio_text,
)
from perfkit.report.tables import one_line
from perfkit.tracking.finding import nearest

_LONGEST_LABEL, _MOST_NAMED = 60, 5


@dataclass(frozen=True)
class Column:
    """One figure of every run. The baseline's is first."""

    heading: str
    figures: Sequence[Estimate | None]
    exact: bool = False  # A loss needs more digits than a time.

    def value(self, index: int) -> float | None:
        return figure.value if (figure := self.figures[index]) else None

    def ratio(self, index: int) -> Estimate | None:
        found = ratio(self.figures[index], self.figures[0])
        return found if index or not found else Estimate(1.0)

    def cell(self, index: int) -> str:
        """The value, and on a line of its own the ratio."""
        figure, found = self.figures[index], self.ratio(index)
        text = f"{figure.value:.6g}" if figure and self.exact else number(figure)
        return f"{text}\n{ratio_text(found)}" if index and found else text


class Figures:
    """Each run's figures, loss and place on the frontier. Run 0 is the baseline."""

    def __init__(self, runs: Sequence[RunRecord], metrics: Iterable[str] = ()) -> None:
        self.runs = runs
        names = [one_line(run.name, _LONGEST_LABEL) for run in runs]
        uses = Counter(names)
        self.labels = [
            name if uses[name] == 1 else f"{name} ({run.run_id[:8]})"
            for name, run in zip(names, runs, strict=True)
        ]
        self.loss_key = loss_key(run.metrics for run in runs)
        self.learning = [learning_of(run, runs[0], self.loss_key) for run in runs]
        timed = [run for run in runs if run.figure("step_ms")]
        self.batches_differ = any(batches_differ(run, timed[0]) for run in timed)
        self.per_sample = self.batches_differ and any(run.samples_per_step for run in timed)
        self.several_devices = any(run.total_peak != run.figure("peak_mib") for run in runs)

        headings = {"step_ms": "step ms"} | PARTS | THROUGHPUT | MEMORY
        if self.several_devices:
            headings |= {key: f"{name}\nfullest device" for key, name in MEMORY.items()}
        columns = {key: Column(name, [run.figure(key) for run in runs]) for key, name in headings.items()}
        for key, name in ({"step_ms": "ms a sample"} | PARTS).items():
            columns[f"{key}_per_sample"] = Column(name, [run.per_sample(key) for run in runs])
        columns["last_loss"] = Column("last loss", [run.last(self.loss_key or "") for run in runs], True)
        columns["total_peak_mib"] = self.memory = Column(
            "peak MiB" + "\nall devices" * self.several_devices, [run.total_peak for run in runs]
        )
        self.columns = columns
        for key in metrics:
            self._add_metric(key)
        suffix = "_per_sample" if self.per_sample else ""
        self.time, self.parts = columns["step_ms" + suffix], [columns[key + suffix] for key in PARTS]
        self.time_unit = "ms a sample" if self.per_sample else "ms a step"
        self.costs = [
            (time.value, peak.value) if time and peak else None
            for time, peak in zip(self.time.figures, self.memory.figures, strict=True)
        ]
        self.on_frontier = frontier(self.costs)
        self.has_frontier = sum(map(bool, self.costs)) > 1

    def _add_metric(self, key: str) -> Column:
        column = self.columns[f"metric:{key}"] = Column(
            one_line(key), [run.last(key) for run in self.runs], True
        )
        return column

    def order_by(self, sort: str) -> list[int]:
        """The runs' indices by a figure, a metric, a parameter or `run`. Those that lack it come last."""
        key, direction = re.fullmatch(r"(?is)\s*(.*?)(?:\s+(asc|desc))?\s*", sort).groups()  # type: ignore[union-attr]
        places = [_place(value) for value in self._values_of(key)]
        known = {index: place for index, place in enumerate(places) if place is not None}
        order = sorted(known, key=known.__getitem__, reverse=str(direction).lower() == "desc")
        return order + [index for index in range(len(places)) if index not in known]

    def _values_of(self, key: str) -> list[str | float | None]:
        metrics = {name for run in self.runs for name in run.metrics}
        params = {name for run in self.runs for name in run.params}
        metric = re.sub(r"^metrics?[.:]", "", key).strip("`") if key not in metrics else key
        param = re.sub(r"^params?[.:]", "", key).strip("`") if key not in params else key
        if key in self.columns or metric in metrics:
            column = self.columns.get(key) or self._add_metric(metric)
            return [column.value(index) for index in range(len(self.runs))]
        if param in params:
            return [run.params.get(param) for run in self.runs]
        if key == "run":
            return [run.name for run in self.runs]
        hint = nearest(key, {"run", *self.columns, *metrics, *params})
        raise PerfkitError(f"These runs have no figure, metric or parameter {key!r} to sort by. {hint}")

    def some(self, indices: Sequence[int], most: int = _MOST_NAMED) -> str:
        """The runs' names, or the first few of many."""
        rest = f" and {len(indices) - most} more" if len(indices) > most else ""
        return ", ".join(self.labels[index] for index in indices[:most]) + rest


def _place(value: str | float | None) -> tuple[float, list[str]] | None:
    """Numbers go by size, before any text. In text, trial-9 comes before trial-10."""
    if value is None:
        return None
    try:
        return None if math.isnan(float(value)) else (float(value), [])
    except ValueError:
        return math.inf, [
            part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(value))
        ]
