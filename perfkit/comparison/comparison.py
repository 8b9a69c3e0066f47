"""Runs side by side: their figures as ratios to a baseline, and what may explain them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from perfkit.comparison.differences import parameter_differences, plan_differences
from perfkit.report.runs import (
    LOSS_KEYS,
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
from perfkit.report.tables import Table, as_csv, one_line, print_tables

_MOST_NAMED, _MOST_VERDICTS, _LONGEST_LABEL = 5, 10, 60


@dataclass(frozen=True)
class _Column:
    """One figure of every run. The baseline's is first."""

    heading: str
    figures: Sequence[Estimate | None]
    exact: bool = False  # A loss needs more digits than a time.

    def ratio(self, index: int) -> Estimate | None:
        found = ratio(self.figures[index], self.figures[0])
        return found if index or not found else Estimate(1.0)

    def cell(self, index: int) -> str:
        figure, found = self.figures[index], self.ratio(index)
        text = f"{figure.value:.6g}" if figure and self.exact else number(figure)
        return text + " " + ratio_text(found, "\n") if index and found else text


class Comparison:
    """Several runs' figures as ratios to a baseline's, as text, CSV or HTML."""

    def __init__(self, runs: Sequence[RunRecord], metrics: Iterable[str] = ()) -> None:
        """The first run is the baseline. `metrics` are further keys, to compare by their last values."""
        self.runs, self.baseline = runs, runs[0]
        names = [one_line(run.name, _LONGEST_LABEL) for run in runs]
        uses = Counter(names)
        self.labels = [
            name if uses[name] == 1 else f"{name} ({run.run_id[:8]})"
            for name, run in zip(names, runs, strict=True)
        ]
        self._loss_key = loss_key(run.metrics for run in runs)
        timed = [run for run in runs if run.figure("step_ms")]
        self._batches_differ = any(batches_differ(run, timed[0]) for run in timed)
        self._per_sample = self._batches_differ and any(run.samples_per_step for run in timed)

        headings = {"step_ms": "step ms"} | PARTS | THROUGHPUT | MEMORY
        columns = {key: _Column(name, [run.figure(key) for run in runs]) for key, name in headings.items()}
        for key, name in ({"step_ms": "ms a sample"} | PARTS).items():
            columns[f"{key}_per_sample"] = _Column(name, [run.per_sample(key) for run in runs])
        columns["last_loss"] = _Column("last loss", [run.last(self._loss_key or "") for run in runs], True)
        extra = {f"metric:{key}": _Column(key, [run.last(key) for run in runs], True) for key in metrics}
        self._columns, self._results = columns | extra, ["last_loss", *extra]
        suffix = "_per_sample" if self._per_sample else ""
        self._time, self._parts = columns["step_ms" + suffix], [columns[key + suffix] for key in PARTS]
        self._costs = [
            (time.value, peak.value) if time and peak else None
            for time, peak in zip(self._time.figures, columns["peak_mib"].figures, strict=True)
        ]
        self._on_frontier = frontier(self._costs)

    def print(self) -> None:
        warnings = [f"Warning: {warning}" for warning in self._warnings()]
        print_tables(self._tables(), [*self._verdicts(), *self._notes(), *warnings])

    def to_html(self, remarks: Sequence[str] = ()) -> str:
        """Returns the page, which begins with `remarks`, such as a gate's."""
        from perfkit.comparison.frontier_picture import frontier_picture
        from perfkit.report.pages import Page, StepBar

        page = Page(
            "Run comparison",
            subtitle=f"{_count(len(self.runs), 'run')}, against {self.labels[0]}",
            warnings=self._warnings(),
            findings=[*remarks, *self._verdicts()],
            tables=self._tables(),
            notes=self._notes(),
            bar_unit=self._time.heading if self._per_sample else "ms a step",
        )
        for index, label in enumerate(self.labels):
            if time := self._time.figures[index]:
                page.bars.append(StepBar.of(label, time, (part.figures[index] for part in self._parts)))
        if sum(map(bool, self._costs)) > 1:
            page.lead_picture = frontier_picture(self.labels, self._costs, self._on_frontier, page.bar_unit)
        return page.render()

    def to_csv(self) -> str:
        endings = ("", "_ratio", "_ratio_low", "_ratio_high")
        figures = [key + ending for key in self._columns for ending in endings]
        rows: list[list[str | float | None]] = [
            ["run", "run_id", "status", *figures, "on_frontier", "parameter_differences", "plan_differences"]
        ]
        for index, run in enumerate(self.runs):
            row: list[str | float | None] = [run.name, run.run_id, run.status]
            for column in self._columns.values():
                figure, found = column.figures[index], column.ratio(index)
                row += [figure.value if figure else None, found.value if found else None]
                row += found.interval if found and found.interval else (None, None)
            row.append({True: "yes", False: "no", None: None}[self._on_frontier[index]])
            row += [
                " | ".join(find(run, self.baseline)) for find in (parameter_differences, plan_differences)
            ]
            rows.append(row)
        return as_csv(rows)

    def _tables(self) -> list[Table]:
        def named(*keys: str) -> list[_Column]:
            return [self._columns[key] for key in keys]

        times = named("step_ms", "step_ms_per_sample") if self._per_sample else [self._time]
        tables = [
            self._table(f"Against {self.labels[0]}", times + named(*MEMORY), with_frontier=True),
            self._table(f"Parts of the step, median ms{' a sample' * self._per_sample}", self._parts),
            self._table("Throughput and results", named(*THROUGHPUT, *self._results)),
        ]
        differences = [
            [label, "\n".join(lines)]
            for label, run in zip(self.labels[1:], self.runs[1:], strict=True)
            if (lines := parameter_differences(run, self.baseline) + plan_differences(run, self.baseline))
        ]
        if differences:
            header = ["run", f"{self.labels[0]} → this run"]
            tables.append(Table("Parameters and plans that differ", header, differences, text_columns=2))
        return [table for index, table in enumerate(tables) if len(table.header) > 1 or not index]

    def _table(self, title: str, columns: list[_Column], with_frontier: bool = False) -> Table:
        columns = [column for column in columns if any(column.figures)]
        header = ["run", *(column.heading for column in columns)]
        rows = [[label, *(column.cell(at) for column in columns)] for at, label in enumerate(self.labels)]
        if with_frontier and sum(map(bool, self._costs)) > 1:
            header.append("frontier")
            for row, is_on in zip(rows, self._on_frontier, strict=True):
                row.append({True: "yes", False: "no", None: "-"}[is_on])
        return Table(title, header, rows)

    def _verdicts(self) -> list[str]:
        """Which run is better, and where the difference lies."""
        few = len(self.runs) <= _MOST_VERDICTS
        verdicts = [text for index in range(1, len(self.runs)) if few and (text := self._verdict(index))]
        if sum(map(bool, self._costs)) > 1:
            best = sorted((self._costs[at], self.labels[at]) for at, on in enumerate(self._on_frontier) if on)
            verdicts.append(
                f"On the memory-time frontier, fastest first: {_some([label for _, label in best], 10)}."
            )
        return verdicts

    def _verdict(self, index: int) -> str | None:
        clauses = []
        if time := self._time.ratio(index):
            clauses.append(f"{time.value:.2f}× the time{' a sample' * self._per_sample}")
            changes = [
                (ours.value - theirs.value, part.heading)
                for part in self._parts
                if (ours := part.figures[index]) and (theirs := part.figures[0])
            ]
            if time.interval and time.interval[0] <= 1 <= time.interval[1]:
                clauses[0] += " (within noise)"
            elif changes and abs(time.value - 1) >= 0.005:
                change, part = max(changes) if time.value > 1 else min(changes)
                if change * (time.value - 1) > 0:
                    sign = "+" if change > 0 else "−"
                    clauses[0] += f" (the largest change is in {part}, {sign}{number(abs(change))} ms)"
        if peak := self._columns["peak_mib"].ratio(index):
            clauses.append(f"{peak.value:.2f}× the peak memory")
        return f"{self.labels[index]} takes {' and '.join(clauses)}." if clauses else None

    def _warnings(self) -> list[str]:
        warnings = []
        machines: dict[str, list[str]] = {}
        for label, run in zip(self.labels, self.runs, strict=True):
            if "hardware" in run.params:
                machines.setdefault(one_line(run.params["hardware"], 100), []).append(label)
        if len(machines) > 1:
            which = "; ".join(f"{_some(labels)} on {machine}" for machine, labels in machines.items())
            warnings.append(
                f"These runs ran on different hardware, so times may differ for that reason alone: {which}."
            )
        unsized = [
            label
            for label, run in zip(self.labels, self.runs, strict=True)
            if run.figure("step_ms") and not run.samples_per_step
        ]
        if self._batches_differ and unsized:
            warnings.append(
                f"The batch sizes differ, and no time per sample is known for {_some(unsized)}. "
                "Give StepProfiler batch_size_fn=."
            )
        return warnings

    def _notes(self) -> list[str]:
        notes = []
        if self._per_sample:
            notes.append("These runs have different batch sizes, so they are compared by time per sample.")
        ratios = (column.ratio(at) for at in range(len(self.runs)) for column in self._columns.values())
        if any(found and found.interval for found in ratios):
            notes.append("Brackets hold 95% intervals, from the variation within each run.")
        if self._loss_key and self._loss_key not in LOSS_KEYS:
            notes.append(f"The last loss is the last value of {self._loss_key}.")
        remarks: dict[str, list[str]] = {}
        for label, run in zip(self.labels, self.runs, strict=True):
            for remark in _remarks(run):
                remarks.setdefault(remark, []).append(label)
        return notes + [f"{_some(labels)}: {remark}." for remark, labels in remarks.items()]


def _remarks(run: RunRecord) -> list[str]:
    remarks = []
    if not run.figure("step_ms"):
        remarks.append("no step times were logged, which takes StepProfiler")
    elif not run.has_summary:
        remarks.append("no summary yet, so the figures are from the last steps logged")
    elif run.metrics.get("summary/steady_batches") == 0:
        remarks.append("so short that the figures include warm-up")
    if run.status != "FINISHED":
        remarks.append(f"marked {run.status}")
    return remarks + [f"not compared: {why}" for why in run.plans.values() if isinstance(why, str)]


def _some(labels: Sequence[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
