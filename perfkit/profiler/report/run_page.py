"""A run's `report.html`, and the part of it that a notebook shows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from perfkit.core.warn import warn_on_error
from perfkit.formats.step_profile import StepProfile
from perfkit.profiler.report import profile_tables
from perfkit.profiler.report.sheets import PLAN_SHEET, SUMMARY_SHEET
from perfkit.report.pages import Line, Page, StepBar
from perfkit.report.runs import MEMORY, PARTS, THROUGHPUT, Estimate, RunRecord, number
from perfkit.report.tables import Table, one_line

_LINE_POINTS, _LONGEST_VALUE = 400, 200
_MOST_PICTURE_BYTES = 8 * 2**20  # MLflow's viewer shows no file of more than 50 MiB.
_CAPTIONS = {
    "plans/checkpoint.svg": "Checkpoint plan",
    "plans/memory.svg": "Memory plan",
    "plans/placement.svg": "Placement plan",
    "plans/parallel.svg": "Parallel plan",
    "profile/modules.svg": "Time and memory by module",
}


def run_page(
    name: str,
    metrics: Mapping[str, float],
    *,
    params: Mapping[str, object] | None = None,
    findings: Sequence[str] = (),
    pictures: Mapping[str, str | bytes] | None = None,
    tables: Sequence[Table] = (),
    steps: Sequence[tuple[int, float]] = (),
) -> str | None:
    """The page, or None and a warning: a report is never worth a training run.

    Args:
        metrics: The `summary/*` metrics, and the last values of the user's own.
        pictures: SVG by artifact path.
        steps: Batches' indices and milliseconds, in order.
    """
    with warn_on_error(lambda error: f"perfkit could not build report.html: {error!r}"):
        run = RunRecord("", str(name), "", {str(k): str(v) for k, v in (params or {}).items()}, metrics)
        page = _overview(run, findings, tables)
        page.line = _line(steps)
        page.pictures, page.notes = _fitting(pictures or {})
        page.tables = [*page.tables, *(table for table in (_results(run), _parameters(run)) if table.rows)]
        return page.render()
    return None


def profile_page(profile: StepProfile) -> Page:
    """Returns a profile's figures, findings, tables and picture, as a notebook shows them."""
    from perfkit.profiler.report.module_picture import module_picture

    run = RunRecord("", profile.model, "", {}, profile.summary)
    page = _overview(run, [str(finding) for finding in profile.findings], profile_tables.tables(profile))
    page.pictures = [(_CAPTIONS["profile/modules.svg"], module_picture(profile))] if profile.modules else []
    return page


def _overview(run: RunRecord, findings: Sequence[str], tables: Sequence[Table]) -> Page:
    page = Page(one_line(run.name), _subtitle(run), findings=findings, tiles=_tiles(run))
    if means := run.mean_parts():
        page.bar_statistic = "mean"
        page.bars = [StepBar("", sum(means.values()), {name: ms for name, ms in means.items() if ms > 0})]
    if run.metrics.get("summary/steady_batches") == 0:
        page.warnings = ["This run is so short that its figures include warm-up."]
    page.tables = [table for table in (_parts(run), *tables) if table.rows]
    return page


def _subtitle(run: RunRecord) -> str:
    batches = run.metrics.get("summary/batches")
    facts = (run.params.get("model"), batches and f"{batches:,.0f} batches", run.params.get("hardware"))
    return ", ".join(one_line(fact, 80) for fact in facts if fact)


def _interval(figure: Estimate) -> str:
    return "–".join(map(number, figure.interval)) if figure.interval else ""


def _tiles(run: RunRecord) -> list[tuple[str, str, str]]:
    tiles = []
    for key, name in ({"step_ms": "ms a step"} | THROUGHPUT).items():
        if figure := run.figure(key):
            tiles.append(
                (number(figure), name, f"median; 95%: {_interval(figure)}" if figure.interval else "median")
            )
    return tiles + [
        (number(figure), name, "highest measured")
        for key, name in MEMORY.items()
        if (figure := run.figure(key))
    ]


def _parts(run: RunRecord) -> Table:
    """Returns the table of the step's parts. Shares come from the means, since medians do not add up."""
    means = run.mean_parts()
    medians = {name: run.figure(key) for key, name in PARTS.items()}
    if "waiting" in means:  # Forward's median includes it.
        del medians["forward"]
    rows = []
    for name, ms in means.items():
        median = medians.get(name)
        row = [name, number(ms), f"{ms / (sum(means.values()) or 1):.0%}"]
        rows.append([*row, *((number(median), _interval(median)) if median else ("", ""))])
    return Table("Parts of the step", ["part", "mean ms", "share", "median ms", "its 95% interval"], rows)


def _results(run: RunRecord) -> Table:
    rows = [[key, f"{value:.6g}"] for key, value in run.metrics.items() if not key.startswith("summary/")]
    return Table("Last values", ["metric", "value"], sorted(rows))


def _parameters(run: RunRecord) -> Table:
    rows = [[key, one_line(value, _LONGEST_VALUE)] for key, value in sorted(run.params.items())]
    return Table("Parameters", ["parameter", "value"], rows, text_columns=2)


def _line(steps: Sequence[tuple[int, float]]) -> Line | None:
    known = np.array([step for step in steps if math.isfinite(step[1])], dtype=float)
    if len(known) < 2:
        return None
    if len(known) > _LINE_POINTS:
        known = np.array([np.median(group, axis=0) for group in np.array_split(known, _LINE_POINTS)])
    (at, ms), first, last = known.T, steps[0][0], steps[-1][0]
    # A first step that compiles or plans would flatten all the others.
    top = 1.1 * min(ms.max(), 2 * np.percentile(ms, 90)) or 1.0
    across, down = 100 * (at - first) / max(last - first, 1), 100 - 100 * np.minimum(ms / top, 1)
    points = " ".join(f"{x:.2f},{y:.1f}" for x, y in zip(across, down, strict=True))
    return Line(points, first, last, float(top), bool(ms.max() > top))


def _fitting(pictures: Mapping[str, str | bytes]) -> tuple[list[tuple[str, str]], list[str]]:
    """The captions and pictures that the page has room for, and a note for each of the rest."""
    shown, notes, room = [], [], _MOST_PICTURE_BYTES
    paths = set(pictures) - {PLAN_SHEET, SUMMARY_SHEET}  # These only repeat the others.
    for path in sorted(paths, key=lambda path: (path.startswith("search/"), path not in _CAPTIONS, path)):
        content = pictures[path]
        if len(content) > room:
            notes.append(f"{path} is too large for this page, and is among the run's artifacts.")
            continue
        room -= len(content)
        words = str(PurePosixPath(path).with_suffix("")).replace("/", ": ").replace("_", " ").capitalize()
        shown.append((_CAPTIONS.get(path, words), content if isinstance(content, str) else content.decode()))
    return shown, notes
