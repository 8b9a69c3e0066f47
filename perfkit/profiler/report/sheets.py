"""A run's pictures for MLflow's compare page.

That page lists only files outside folders that every chosen run has, gives HTML a box too small to read,
and names no run above a picture. So each run has the same two SVG files, which bear its name.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from perfkit.report.pages import template
from perfkit.report.runs import MEMORY, PARTS, THROUGHPUT, RunRecord, number
from perfkit.report.tables import one_line

PLAN_SHEET, SUMMARY_SHEET = "plan.svg", "summary.svg"
_WIDTH, _LINE, _LONGEST_NAME = 360, 16, 36


def plan_sheet(name: str, pictures: Mapping[str, str]) -> str:
    """The plans among `pictures`, which are SVG by artifact path, one below the other."""
    plans = [svg for path, svg in sorted(pictures.items()) if path.startswith("plans/")]
    return _sheet(name, [] if plans else [("No plan: perfkit changed nothing in this run.", "", 0)], plans)


def summary_sheet(name: str, metrics: Mapping[str, float], pictures: Mapping[str, str]) -> str:
    """The `summary/*` metrics above the picture of the modules."""
    run = RunRecord("", name, "", {}, metrics)
    step = run.figure("step_ms")
    rows = [
        (
            label,
            number(figure),
            min(figure.value / step.value, 1) if step and step.value and key in PARTS else 0,
        )
        for key, label in ({"step_ms": "ms a step"} | PARTS | MEMORY | THROUGHPUT).items()
        if (figure := run.figure(key))
    ]
    return _sheet(name, rows, [svg for path, svg in pictures.items() if path == "profile/modules.svg"])


def _sheet(name: str, rows: Sequence[tuple[str, str, float]], pictures: Iterable[str]) -> str:
    """A row is a label, a figure and the share of the step that it takes."""
    images, top = [], _LINE * (len(rows) + 2.0)
    for svg in pictures:
        if box := re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', svg):
            height = round(_WIDTH * float(box[2]) / float(box[1]), 1)
            images.append((svg, top, height))
            top += height + _LINE
    return template("sheet.svg").render(
        name=one_line(name, _LONGEST_NAME), rows=rows, images=images, width=_WIDTH, height=top, line=_LINE
    )
