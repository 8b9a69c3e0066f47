"""Runs side by side: their figures as ratios to a baseline, and what may explain them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from perfkit.comparison.differences import (
    parameter_cells,
    parameter_differences,
    plan_differences,
    varying_parameters,
)
from perfkit.comparison.figures import Column, Figures
from perfkit.comparison.verdict import FEW_RUNS, FRONTIER, explanations, verdict
from perfkit.report.notebook import ShowsPage
from perfkit.report.pages import Page, StepBar
from perfkit.report.runs import LOSS_KEYS, THROUGHPUT, RunRecord
from perfkit.report.tables import Table, as_csv, one_line, print_tables

if TYPE_CHECKING:
    from pandas import DataFrame

_ROWS_SHOWN, _LONGEST_HEADING = 50, 40
_YES_OR_NO = {True: "yes", False: "no"}


class Comparison(ShowsPage):
    """Several runs' figures as ratios to a baseline's. It shows itself in a notebook, and prints as text."""

    def __init__(
        self,
        runs: Sequence[RunRecord],
        metrics: Iterable[str] = (),
        *,
        sort: str | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """The first run is the baseline. `metrics` are further keys, to compare by their last values.

        `notes` say how the runs were chosen.
        """
        self._figures = figures = Figures(runs, metrics)
        self.runs, self.baseline, self.labels = runs, runs[0], figures.labels
        self._order = list(range(len(runs))) if sort is None else figures.order_by(sort)
        self._sort, self._choices, self._varying = sort, [*map(one_line, notes)], varying_parameters(runs)

    def print(self) -> None:
        """Prints the tables, and then the verdict, which so stays on the screen."""
        lines = [*explanations(self._figures, self._order), *self._notes(), *self._choices]
        lines += [f"Warning: {warning}" for warning in self._warnings()]
        answers = [f"{question}: {answer}" for question, answer in verdict(self._figures)]
        print_tables([self._main_table(), *self._tables()], [*lines, *[""] * bool(answers), *answers])

    def to_html(self, remarks: Sequence[str] = ()) -> str:
        """Returns a page that needs no other file. `remarks`, such as a gate's, follow its verdict."""
        page = self._page(pictures=True)
        page.findings = [*remarks, *page.findings]
        return page.render()

    def to_csv(self) -> str:
        return as_csv(self._rows())

    def to_dataframe(self) -> DataFrame:
        """Returns a row for each run, with the columns of the CSV."""
        from pandas import DataFrame

        header, *rows = self._rows()
        return DataFrame(rows, columns=header)

    def _page(self, pictures: bool) -> Page:
        figures, count = self._figures, len(self.runs)
        page = Page(
            "Run comparison",
            subtitle=f"{count} run{'s' * (count != 1)}, against {self.labels[0]}",
            verdict=verdict(figures),
            warnings=self._warnings(),
            findings=self._choices,
            lead_table=self._main_table(),
            tables=self._tables(),
            rows_shown=_ROWS_SHOWN,
            notes=[*explanations(figures, self._order), *self._notes()],
            bar_unit=figures.time_unit,
        )
        for index in self._order:
            if time := figures.time.figures[index]:
                parts = (part.figures[index] for part in figures.parts)
                page.bars.append(StepBar.of(self.labels[index], time, parts))
        if pictures and figures.has_frontier:
            from perfkit.comparison.frontier_picture import frontier_picture  # matplotlib is slow to import

            page.lead_picture, page.lead_caption = frontier_picture(figures), FRONTIER
        return page

    def _rows(self) -> list[list[str | float | None]]:
        figures = self._figures
        endings = ("", "_ratio", "_ratio_low", "_ratio_high")
        rows: list[list[str | float | None]] = [
            [
                *("run", "run_id", "status"),
                *(key + ending for key in figures.columns for ending in endings),
                *("on_frontier", "parameter_differences", "plan_differences", "learning"),
                *(f"param:{key}" for key in self._varying),
            ]
        ]
        for index in self._order:
            run, is_on = self.runs[index], figures.on_frontier[index]
            row: list[str | float | None] = [run.name, run.run_id, run.status]
            for column in figures.columns.values():
                found = column.ratio(index)
                row += [column.value(index), found.value if found else None]
                row += found.interval if found and found.interval else (None, None)
            row.append(None if is_on is None else _YES_OR_NO[is_on])
            row += [
                " | ".join(find(run, self.baseline)) for find in (parameter_differences, plan_differences)
            ]
            row.append(figures.learning[index].outcome if index else "baseline")
            rows.append([*row, *map(run.params.get, self._varying)])
        return rows

    def _main_table(self) -> Table:
        figures, columns = self._figures, self._figures.columns
        chosen = [columns["step_ms"]] * figures.per_sample + [figures.time, figures.memory]
        chosen += [columns["peak_mib"]] * figures.several_devices
        texts = {}
        if len(self.runs) > 1 and figures.loss_key:
            texts["final loss"] = ["baseline", *map(str, figures.learning[1:])]
        if figures.has_frontier:
            texts["frontier"] = ["-" if is_on is None else _YES_OR_NO[is_on] for is_on in figures.on_frontier]
        parameters = [
            (one_line(key, _LONGEST_HEADING), parameter_cells(self.runs, key)) for key in self._varying
        ]
        title = f"Against {self.labels[0]}" + (f", by {one_line(self._sort)}" if self._sort else "")
        return self._table(title, chosen, [*texts.items(), *parameters])

    def _tables(self) -> list[Table]:
        figures = self._figures
        results = [*THROUGHPUT, "activation_mib", "last_loss"]
        results += [key for key in figures.columns if key.startswith("metric:")]
        tables = [
            self._table(f"Parts of the step, median ms{' a sample' * figures.per_sample}", figures.parts),
            self._table("Throughput and results", [figures.columns[key] for key in results]),
        ]
        few = len(self.runs) <= FEW_RUNS  # Of a sweep's parameters, the columns say enough.
        finders = [parameter_differences] * few + [plan_differences]
        differences = [
            [self.labels[index], "\n".join(lines)]
            for index in self._order
            if (lines := [line for find in finders for line in find(self.runs[index], self.baseline)])
        ]
        if differences:
            header = ["run", f"{self.labels[0]} → this run"]
            title = "Parameters and plans that differ" if few else "Plans that differ"
            tables.append(Table(title, header, differences, text_columns=2))
        return [table for table in tables if len(table.header) > 1]

    def _table(
        self, title: str, columns: Sequence[Column], texts: Sequence[tuple[str, Sequence[str]]] = ()
    ) -> Table:
        columns = [column for column in columns if any(column.figures)]
        header = ["run", *(column.heading for column in columns), *(heading for heading, _ in texts)]
        rows = [
            [self.labels[at], *(column.cell(at) for column in columns), *(cells[at] for _, cells in texts)]
            for at in self._order
        ]
        return Table(title, header, rows)

    def _warnings(self) -> list[str]:
        figures, warnings = self._figures, []
        machines: dict[str, list[int]] = {}
        for index, run in enumerate(self.runs):
            if "hardware" in run.params:
                machines.setdefault(one_line(run.params["hardware"], 100), []).append(index)
        if len(machines) > 1:
            which = "; ".join(f"{figures.some(own)} on {machine}" for machine, own in machines.items())
            warnings.append(
                f"These runs ran on different hardware, so times may differ for that reason alone: {which}."
            )
        unsized = [
            at for at, run in enumerate(self.runs) if run.figure("step_ms") and not run.samples_per_step
        ]
        if figures.batches_differ and unsized:
            warnings.append(
                f"The batch sizes differ, and no time per sample is known for {figures.some(unsized)}. "
                "Give StepProfiler batch_size_fn=."
            )
        return warnings

    def _notes(self) -> list[str]:
        figures, notes = self._figures, []
        if figures.per_sample:
            notes.append("These runs have different batch sizes, so they are compared by time per sample.")
        ratios = [column.ratio(at) for at in range(1, len(self.runs)) for column in figures.columns.values()]
        if any(ratios):
            notes.append(f"Below each value is its ratio to {self.labels[0]}'s.")
        if any(found and found.interval for found in ratios):
            notes[-1] += " Brackets hold 95% intervals, from the variation within each run."
        if figures.loss_key and len(self.runs) > 1:
            notes.append(f"The final loss is the mean of the last points of {one_line(figures.loss_key)}.")
        elif figures.loss_key and figures.loss_key not in LOSS_KEYS:
            notes.append(f"The last loss is the last value of {one_line(figures.loss_key)}.")
        remarks: dict[str, list[int]] = {}
        for index, run in enumerate(self.runs):
            for remark in _remarks(run):
                remarks.setdefault(remark, []).append(index)
        return notes + [f"{figures.some(own)}: {remark}." for remark, own in remarks.items()]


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
