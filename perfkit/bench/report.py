"""A sweep of layer benchmarks, as ratios to each layer's control."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from perfkit.formats.bench_config import CONTROL
from perfkit.formats.bench_results import FIGURES, PARTS, Case, SweepResults
from perfkit.formats.sizes import MIB, format_size
from perfkit.report.tables import Table, as_csv, one_line, print_tables

if TYPE_CHECKING:
    from pandas import DataFrame

# A sweep makes dozens of comparisons, and at 95% a few of them would be false alarms.
CONFIDENCE = 0.99
_TRIMMED = 0.2  # from each end, for the rounds that something else disturbed
_LEAST_PAIRS = 3
_TEXT_COLUMNS = ("layer", "batch_size", "variant", "status", "reason")
_FIGURE_COLUMNS = (
    *(f"{what}_ratio{end}" for what in ("time", "memory") for end in ("", "_low", "_high")),
    *(f"{part}_{figure}" for part in PARTS for figure in FIGURES),
    "peak_mib",
    "activation_mib",
    "runs",
    "repeats",
)


class Ratio(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def differs(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


def paired_ratio(values: Sequence[float], controls: Sequence[float]) -> Ratio | None:
    """The trimmed geometric mean of each round's ratio, with Tukey and McLaughlin's interval."""
    from scipy.special import stdtrit

    pairs = [(value, control) for value, control in zip(values, controls, strict=False) if value and control]
    if not pairs:
        return None
    logs = np.sort(np.log([value / control for value, control in pairs]))
    count = len(logs)
    cut = int(_TRIMMED * count)
    kept = logs[cut : count - cut]
    middle = float(kept.mean())
    if count < _LEAST_PAIRS:
        return Ratio(float(np.exp(middle)))
    squares = np.clip(logs, kept[0], kept[-1]).var() * count
    half = stdtrit(len(kept) - 1, (1 + CONFIDENCE) / 2) * np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return Ratio(*np.exp([middle, middle - half, middle + half]).tolist())


@dataclass(frozen=True)
class Row:
    case: Case
    time: Ratio | None = None
    memory: Ratio | None = None

    @classmethod
    def over(cls, case: Case, control: Case | None) -> Row:
        if not (case.result and control and control.result):
            return cls(case)
        return cls(
            case,
            paired_ratio(case.result.wall.runs_ms, control.result.wall.runs_ms),
            paired_ratio(case.result.peaks_bytes, control.result.peaks_bytes),
        )

    def figures(self) -> dict[str, float]:
        """Those that are known."""
        found: dict[str, Any] = {}
        for what, ratio in (("time", self.time), ("memory", self.memory)):
            found |= zip((f"{what}_ratio{end}" for end in ("", "_low", "_high")), ratio or (), strict=False)
        if result := self.case.result:
            for part in PARTS:
                found |= {f"{part}_{name}": getattr(getattr(result, part), name, None) for name in FIGURES}
            if result.peak_bytes is not None and result.activation_bytes is not None:
                found |= {
                    "peak_mib": result.peak_bytes / MIB,
                    "activation_mib": result.activation_bytes / MIB,
                }
            found |= {"runs": result.runs, "repeats": result.repeats}
        return {name: figure for name, figure in found.items() if figure is not None}


class BenchmarkReport:
    """The report of `perfkit bench`, from the raw results that it saved."""

    def __init__(self, results: SweepResults) -> None:
        self.results = results
        controls = {(case.layer, case.batch_size): case for case in results.cases if case.variant == CONTROL}
        self.rows = [Row.over(case, controls.get((case.layer, case.batch_size))) for case in results.cases]
        self.variants = list(dict.fromkeys(case.variant for case in results.cases))
        self.groups: dict[tuple[str, int], dict[str, Row]] = {}
        for row in self.rows:
            self.groups.setdefault((row.case.layer, row.case.batch_size), {})[row.case.variant] = row

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(SweepResults.load(path))

    def to_dataframe(self) -> DataFrame:
        """A row for each case, with the columns of the CSV."""
        from pandas import DataFrame

        frame = DataFrame(self._records(), columns=[*_TEXT_COLUMNS, *_FIGURE_COLUMNS])
        return frame.astype(dict.fromkeys(_FIGURE_COLUMNS, float))

    def to_csv(self) -> str:
        return as_csv([[*_TEXT_COLUMNS, *_FIGURE_COLUMNS], *self._records()])

    def to_svg(self) -> str:
        from perfkit.bench.picture import ratios_svg  # matplotlib is slow to import

        return ratios_svg(self)

    def print(self) -> None:
        step = "forward" if self.results.config.forward_only else "forward and backward"
        tables = [self._pivot(f"Time of {step}", "time"), self._pivot("Peak memory", "memory")]
        print_tables(tables, self._notes())

    def _records(self) -> list[list[Any]]:
        return [
            [*(getattr(row.case, name) for name in _TEXT_COLUMNS), *map(row.figures().get, _FIGURE_COLUMNS)]
            for row in self.rows
        ]

    def _pivot(self, title: str, what: str) -> Table:
        rows = [
            [one_line(layer), str(batch_size), *(_cell(group.get(name), what) for name in self.variants)]
            for (layer, batch_size), group in self.groups.items()
        ]
        return Table(title, ["layer", "batch", *map(one_line, self.variants)], rows, text_columns=2)

    def _notes(self) -> list[str]:
        notes = [", ".join(f"{name} {value}" for name, value in self.results.machine.items())]
        if len(self.variants) > 1:
            notes.append(
                f"Ratios are to the control, with {CONFIDENCE:.0%} intervals; ≈ marks one that includes 1."
            )
            if self.results.config.runs < _LEAST_PAIRS:
                notes.append(f"An interval for time needs {_LEAST_PAIRS} runs.")
        notes += [
            f"{case.layer}, batch {case.batch_size}, {case.variant}: {case.status}: {case.reason}"
            for case in self.results.cases
            if case.status in ("failed", "out of memory")
        ]
        if not self.results.finished:
            notes.append("This sweep is unfinished. Its command, run again, goes on from here.")
        return [one_line(note) for note in notes]


def _cell(row: Row | None, what: str) -> str:
    if row is None or row.case.status == "not applicable":
        return "n/a"
    if (result := row.case.result) is None:
        return row.case.status
    ratio = getattr(row, what)
    if ratio is None or row.case.variant == CONTROL:
        if what == "memory":
            return "unknown" if result.peak_bytes is None else format_size(result.peak_bytes)
        return f"{result.wall.median_ms:.3f} ms"
    if ratio.low is None or ratio.high - ratio.low < 1e-9:
        return f"{ratio.value:.2f}×"
    return f"{'' if ratio.differs else '≈'}{ratio.value:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})"
