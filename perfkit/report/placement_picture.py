"""A placement as a picture: the layers in order, coloured by device."""

from __future__ import annotations

import math
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import format_size
from perfkit.report.pictures import PALETTE, figure, to_svg

_MARKERS = "osD^vP<X>"
_WIDTH, _LINE_HEIGHT, _COLUMNS = 11.0, 0.17, 3
_MOST_LINES, _LONGEST_NAME = 600, 46


def device_colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def shortened(name: str, length: int = _LONGEST_NAME) -> str:
    """The end of a name says the most. Control characters have no place in SVG."""
    name = "".join(letter if letter.isprintable() else " " for letter in name) or "(root)"
    return name if len(name) <= length else "…" + name[1 - length :]


def placement_svg(plan: PlacementPlan) -> str:
    """One lane a device, so that position says all that colour does, above a list that names the layers."""
    lines = _lines(plan)
    rows = math.ceil(len(lines) / _COLUMNS)
    heights = (0.9 + 0.32 * len(plan.devices), 0.1 + _LINE_HEIGHT * rows)
    with figure(_WIDTH, sum(heights) + 0.5) as picture:
        _draw(picture, plan, lines, heights)
        return to_svg(picture)


def _draw(
    picture: Figure, plan: PlacementPlan, lines: list[tuple[int | None, str]], heights: tuple[float, float]
) -> None:
    predicted = "" if plan.predicted_ms is None else f": {plan.predicted_ms:.2f} ms predicted"
    picture.suptitle(f"Placement of {shortened(plan.model)}{predicted}")
    above, below = picture.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
    _draw_lanes(above.subplots(), plan)
    _draw_list(below.add_axes((0.01, 0, 0.98, 1)), lines)


def _draw_lanes(axes: Axes, plan: PlacementPlan) -> None:
    spans: list[list[tuple[float, int]]] = [[] for _ in plan.devices]
    start = 0.5
    for index, run in plan.runs():
        spans[index].append((start, len(run)))
        start += len(run)
    counts, labels = Counter(plan.placement.values()), []
    for index, device in enumerate(plan.devices):
        axes.axhline(index, color="0.88", linewidth=0.6, zorder=0)
        colour = device_colour(index)
        axes.broken_barh(spans[index], (index - 0.38, 0.76), color=colour, linewidth=0.4)
        peak = f", peak {format_size(plan.predicted_peak_bytes[index])}" if plan.predicted_peak_bytes else ""
        labels.append(f"{shortened(device)} ({counts[index]} of {len(plan.placement)}{peak})")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0.5, max(start, 1.5)), ylim=(len(labels) - 0.5, -0.5), xlabel="layer, numbered as below")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _lines(plan: PlacementPlan) -> list[tuple[int | None, str]]:
    """Every layer of a small model. Of a large one, the first and last of each run on one device."""
    lines: list[tuple[int | None, str]] = []
    number = 1
    for index, run in plan.runs():
        entries = [f"{number + at}  {shortened(name)}" for at, name in enumerate(run)]
        if len(plan.placement) > 45 and len(run) > 3:
            entries[1:-1] = [f"      … {len(run) - 2} more"]
        lines += [(index, f"{entry}  [{shortened(plan.devices[index], 14)}]") for entry in entries]
        number += len(run)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [(None, "… the plan's JSON lists the rest")]
    return lines


def _draw_list(axes: Axes, lines: list[tuple[int | None, str]]) -> None:
    rows = max(1, math.ceil(len(lines) / _COLUMNS))
    places: dict[int, list[tuple[int, int]]] = {}
    for position, (index, text) in enumerate(lines):
        column, row = divmod(position, rows)
        axes.text(column + 0.035, row, text, fontsize=7, va="center", in_layout=False)
        if index is not None:
            places.setdefault(index, []).append((column, row))
    for index, points in places.items():
        across, down = zip(*points, strict=True)
        marker = _MARKERS[index % len(_MARKERS)]
        axes.scatter([at + 0.015 for at in across], down, s=26, color=device_colour(index), marker=marker)
    axes.set(xlim=(0, _COLUMNS), ylim=(rows, -1))
    axes.set_axis_off()
