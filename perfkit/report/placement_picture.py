"""A placement as a picture: the layers in order, coloured by device."""

from __future__ import annotations

from collections import Counter

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import format_size
from perfkit.report.pictures import COLUMN_WIDTH, PALETTE, figure, to_svg

_MARKERS = "osD^vP<X>"
_LINE_HEIGHT, _LANE_HEIGHT = 0.19, 0.42
_MOST_LINES, _LONGEST_NAME, _LINE_LENGTH = 45, 46, 60


def device_colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def shortened(name: str, length: int = _LONGEST_NAME) -> str:
    """Shortens a name from the front, and drops control characters, which SVG cannot hold."""
    name = "".join(letter if letter.isprintable() else " " for letter in name) or "(root)"
    return name if len(name) <= length else "…" + name[1 - length :]


def placement_svg(plan: PlacementPlan) -> str:
    """Draws one lane for each device, above a list that names the layers."""
    lines = _lines(plan)
    heights = (0.55 + _LANE_HEIGHT * len(plan.devices), 0.1 + _LINE_HEIGHT * len(lines))
    with figure(COLUMN_WIDTH, sum(heights) + 0.5) as picture:
        _draw(picture, plan, lines, heights)
        return to_svg(picture)


def _draw(
    picture: Figure, plan: PlacementPlan, lines: list[tuple[int | None, str]], heights: tuple[float, float]
) -> None:
    predicted = "" if plan.predicted_ms is None else f": {plan.predicted_ms:.2f} ms predicted"
    picture.suptitle(f"Placement of {shortened(plan.model, 20)}{predicted}", size=11)
    above, below = picture.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
    _draw_lanes(above.subplots(), plan)
    _draw_list(below.add_axes((0.01, 0, 0.98, 1)), lines)


def _draw_lanes(axes: Axes, plan: PlacementPlan) -> None:
    spans: list[list[tuple[float, int]]] = [[] for _ in plan.devices]
    start = 0.5
    for index, run in plan.runs():
        spans[index].append((start, len(run)))
        start += len(run)
    counts = Counter(plan.placement.values())
    for index, device in enumerate(plan.devices):
        lane = (index + 0.5, 0.42)
        axes.broken_barh([(0.5, start - 0.5)], lane, color="0.94", linewidth=0)
        # The dark edge keeps a pale colour, and a single layer among hundreds, in sight.
        axes.broken_barh(spans[index], lane, facecolor=device_colour(index), edgecolor="0.15", linewidth=0.4)
        peak = f", peak {format_size(plan.predicted_peak_bytes[index])}" if plan.predicted_peak_bytes else ""
        label = f"{shortened(device, 24)} ({counts[index]} of {len(plan.placement)}{peak})"
        axes.text(0.5, index + 0.4, label, size=9.5, in_layout=False)
    axes.set(xlim=(0.5, max(start, 1.5)), ylim=(len(plan.devices), 0), yticks=[])
    axes.set_xlabel("layer, numbered as below")
    axes.spines.left.set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _lines(plan: PlacementPlan) -> list[tuple[int | None, str]]:
    """Every layer of a small model. Of a large one, the ends of its longest stretches on one device."""
    stretches: list[tuple[int, list[tuple[int | None, str]]]] = []
    number = 1
    for index, run in plan.runs():
        device = f"  [{shortened(plan.devices[index], 14)}]"
        room = _LINE_LENGTH - len(device) - len(str(number + len(run))) - 2
        entries = [f"{number + at}  {shortened(name, room)}{device}" for at, name in enumerate(run)]
        if len(plan.placement) > _MOST_LINES and len(run) > 3:
            entries[1:-1] = [f"      … {len(run) - 2} more"]
        stretches.append((len(run), [(index, entry) for entry in entries]))
        number += len(run)
    if sum(len(lines) for _, lines in stretches) <= _MOST_LINES:
        return [line for _, lines in stretches for line in lines]
    longest = sorted(range(len(stretches)), key=lambda at: -stretches[at][0])[: _MOST_LINES // 6]
    heading = f"The {len(longest)} longest of {len(stretches)} stretches; the plan's JSON has all."
    return [(None, heading), *(line for at in sorted(longest) for line in stretches[at][1])]


def _draw_list(axes: Axes, lines: list[tuple[int | None, str]]) -> None:
    rows: dict[int, list[int]] = {}
    for row, (index, text) in enumerate(lines):
        axes.text(0.045, row, text, fontsize=9, va="center", in_layout=False)
        if index is not None:
            rows.setdefault(index, []).append(row)
    for index, own in rows.items():
        marker, colour = _MARKERS[index % len(_MARKERS)], device_colour(index)
        axes.scatter(
            [0.02] * len(own), own, s=30, color=colour, marker=marker, edgecolor="0.15", linewidth=0.4
        )
    axes.set(xlim=(0, 1), ylim=(len(lines), -1))
    axes.set_axis_off()
