"""The report of a sweep: tables, a CSV file and a picture of each variant against the plain layer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Self

from perfkit.bench.ratios import CONFIDENCE, LEAST_PAIRS, CaseRatios
from perfkit.formats.bench_config import CONTROL
from perfkit.formats.bench_results import FIGURES, PARTS, SweepResults
from perfkit.formats.sizes import format_size
from perfkit.report.notebook import ShowsPage
from perfkit.report.pages import Page
from perfkit.report.tables import Table, as_csv, one_line, print_tables

if TYPE_CHECKING:
    from pandas import DataFrame

_TEXT_COLUMNS = ("layer", "batch_size", "variant", "status", "reason")
_FIGURE_COLUMNS = (
    *(f"{what}_ratio{end}" for what in ("time", "memory") for end in ("", "_low", "_high")),
    *(f"{part}_{figure}" for part in PARTS for figure in FIGURES),
    "peak_mib",
    "activation_mib",
    "runs",
    "repeats",
)


class BenchmarkReport(ShowsPage):
    """The report of `perfkit bench`, from the raw results that it saved."""

    def __init__(self, results: SweepResults) -> None:
        self.results = results
        controls = {(case.layer, case.batch_size): case for case in results.cases if case.variant == CONTROL}
        self.rows = [
            CaseRatios.over(case, controls.get((case.layer, case.batch_size))) for case in results.cases
        ]
        self.variants = list(dict.fromkeys(case.variant for case in results.cases))
        self.groups: dict[tuple[str, int], dict[str, CaseRatios]] = {}
        for row in self.rows:
            self.groups.setdefault((row.case.layer, row.case.batch_size), {})[row.case.variant] = row

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(SweepResults.load(path))

    def to_dataframe(self) -> DataFrame:
        """Returns a row for each case, with the columns of the CSV."""
        from pandas import DataFrame

        frame = DataFrame(self._records(), columns=[*_TEXT_COLUMNS, *_FIGURE_COLUMNS])
        return frame.astype(dict.fromkeys(_FIGURE_COLUMNS, float))

    def to_csv(self) -> str:
        return as_csv([[*_TEXT_COLUMNS, *_FIGURE_COLUMNS], *self._records()])

    def to_svg(self) -> str:
        from perfkit.bench.picture import ratios_svg  # matplotlib is slow to import

        return ratios_svg(self.groups, self.variants)

    def print(self) -> None:
        print_tables(self._tables(), self._notes())

    def _page(self, pictures: bool) -> Page:
        drawn = [("", self.to_svg())] if pictures and len(self.variants) > 1 else []
        return Page("Layer benchmarks", pictures=drawn, tables=self._tables(), notes=self._notes())

    def _tables(self) -> list[Table]:
        step = "forward" if self.results.config.forward_only else "forward and backward"
        return [self._pivot(f"Time of {step}", "time"), self._pivot("Peak memory", "memory")]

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
            if self.results.config.runs < LEAST_PAIRS:
                notes.append(f"An interval for time needs {LEAST_PAIRS} runs.")
        notes += [
            f"{case.layer}, batch {case.batch_size}, {case.variant}: {case.status}: {case.reason}"
            for case in self.results.cases
            if case.status in ("failed", "out of memory")
        ]
        if not self.results.finished:
            notes.append("This sweep is unfinished. Run the same command again to resume it.")
        return [one_line(note) for note in notes]


def _cell(row: CaseRatios | None, what: str) -> str:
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
