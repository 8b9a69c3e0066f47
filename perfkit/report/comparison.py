"""Runs side by side: their summaries as ratios to a baseline."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfkit.report.tables import Table, as_csv, as_page, print_tables

# Each summary figure's key and heading.
_HEADLINE = {
    "peak_mib": "peak MiB",
    "activation_mib": "activations MiB",
    "step_ms": "step ms",
    "samples_per_s": "samples/s",
}
_PARTS = {f"{part}_ms": part for part in ("data", "transfer", "forward", "backward", "optimizer", "other")}
_LOSS_KEYS = ("train_loss", "train/loss", "loss", "train_loss_step", "train/loss_step", "loss_step")
_MAX_VALUE_LENGTH = 60


@dataclass(frozen=True)
class RunRecord:
    """What a store holds of a run. Each metric has its last value."""

    run_id: str
    name: str
    status: str
    params: Mapping[str, str]
    metrics: Mapping[str, float]

    def figure(self, key: str) -> float | None:
        value = self.metrics.get(f"summary/{key}")
        return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None


def ratio(run: RunRecord, baseline: RunRecord, key: str) -> Ratio | None:
    """The two runs' errors are independent, so on a log scale they add in quadrature."""
    ours, theirs = run.figure(key), baseline.figure(key)
    if ours is None or not theirs:
        return None
    value = ours / theirs
    ends = [record.figure(f"{key}_{end}") for record in (run, baseline) for end in ("low", "high")]
    positive = [end for end in ends if end is not None and end > 0]
    if run is baseline or len(positive) < len(ends) or value <= 0:
        return Ratio(value, None)
    our_low, our_high, their_low, their_high = positive
    down = math.hypot(math.log(ours / our_low), math.log(their_high / theirs))
    up = math.hypot(math.log(our_high / ours), math.log(theirs / their_low))
    return Ratio(value, (value * math.exp(-down), value * math.exp(up)))


class Comparison:
    def __init__(self, runs: Sequence[RunRecord]) -> None:
        """The first run is the baseline."""
        self.runs, self.baseline = runs, runs[0]
        uses = Counter(run.name for run in runs)
        self._labels = [run.name if uses[run.name] == 1 else f"{run.name} ({run.run_id[:8]})" for run in runs]
        keys = {key for run in runs for key in run.metrics}
        losses = [key for key in _LOSS_KEYS if key in keys] + sorted(k for k in keys if "loss" in k.lower())
        self._loss_key = losses[0] if losses else None

    def print(self) -> None:
        print_tables(self._tables(), self._notes())

    def to_html(self) -> str:
        return as_page("Run comparison", self._tables(), self._notes())

    def to_csv(self) -> str:
        keys = [*_HEADLINE, *_PARTS]
        suffixes = ("", "_ratio", "_ratio_low", "_ratio_high")
        rows: list[list[str | float | None]] = [
            ["run", "run_id", "status", *(key + suffix for key in keys for suffix in suffixes), "last_loss"]
        ]
        for run in self.runs:
            row: list[str | float | None] = [run.name, run.run_id, run.status]
            for key in keys:
                found = ratio(run, self.baseline, key)
                interval = found.interval if found else None
                row += [run.figure(key), found.value if found else None, *(interval or (None, None))]
            rows.append([*row, self._loss(run)])
        return as_csv(rows)

    def _tables(self) -> list[Table]:
        labelled = list(zip(self._labels, self.runs, strict=True))
        headline, parts = [], []
        for label, run in labelled:
            loss = self._loss(run)
            cells = [self._cell(run, key) for key in _HEADLINE]
            headline.append([label, *cells, "-" if loss is None else f"{loss:.6g}"])
            parts.append([label, *(_number(run.figure(key)) for key in _PARTS)])
        tables = [
            Table(f"Against {self._labels[0]}", ["run", *_HEADLINE.values(), "final loss"], headline),
            Table("Parts of the step, median ms", ["run", *_PARTS.values()], parts),
        ]
        differences = [
            [label, key, _shortened(run.params.get(key)), _shortened(self.baseline.params.get(key))]
            for label, run in labelled[1:]
            for key in sorted({*run.params, *self.baseline.params})
            if run.params.get(key) != self.baseline.params.get(key)
        ]
        if differences:
            tables.append(
                Table("Parameters that differ", ["run", "parameter", "value", "baseline"], differences)
            )
        return tables

    def _cell(self, run: RunRecord, key: str) -> str:
        text = _number(run.figure(key))
        if run is not self.baseline and (found := ratio(run, self.baseline, key)):
            text += f" {found.value:.2f}×"
            if found.interval:
                text += "\n({:.2f}–{:.2f})".format(*found.interval)
        return text

    def _loss(self, run: RunRecord) -> float | None:
        return run.metrics.get(self._loss_key) if self._loss_key else None

    def _notes(self) -> list[str]:
        notes = []
        if any((found := ratio(run, self.baseline, "step_ms")) and found.interval for run in self.runs):
            notes.append("Brackets hold 95% intervals, from the variation within each run.")
        if self._loss_key and self._loss_key not in _LOSS_KEYS:
            notes.append(f"The final loss is the last value of {self._loss_key}.")
        for label, run in zip(self._labels, self.runs, strict=True):
            if run.figure("step_ms") is None:
                notes.append(f"{label} has no summary: StepProfiler logs one when a fit ends.")
            elif run.figure("steady_batches") == 0:
                notes.append(f"{label} is so short that its figures include warm-up.")
            if run.status != "FINISHED":
                notes.append(f"{label} is marked {run.status}.")
        for key, consequence in (
            ("hardware", "ran on different hardware, so times may differ for that reason alone"),
            ("batch_size", "have different batch sizes, so compare samples/s and not step times"),
        ):
            if len({run.params[key] for run in self.runs if key in run.params}) > 1:
                notes.append(f"These runs {consequence}.")
        return notes


def summary_line(metrics: Mapping[str, float]) -> str:
    """One run's `summary/*` metrics, in a sentence."""
    run = RunRecord("", "", "", {}, metrics)
    parts = ", ".join(f"{name} {_number(run.figure(key))}" for key, name in _PARTS.items())
    line = f"{_number(run.figure('step_ms'))} ms a step ({parts})"
    for key, template in (
        ("samples_per_s", "; {} samples/s"),
        ("peak_mib", "; peak {} MiB"),
        ("activation_mib", ", activations {} MiB"),
    ):
        if (value := run.figure(key)) is not None:
            line += template.format(_number(value))
    return line


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"


def _shortened(value: str | None) -> str:
    if value is None:
        return "-"
    return value if len(value) <= _MAX_VALUE_LENGTH else value[: _MAX_VALUE_LENGTH - 3] + "..."
