"""Runs by peak memory and time, with the frontier that none of them beats."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox
from numpy import ndarray
from rich.cells import cell_len

from perfkit.comparison.figures import Figures
from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.tables import one_line

Point = tuple[float, float]
_LONGEST_LABEL, _MOST_ALL_NAMED = 24, 12
# In points. The browser draws the names, so they have a fixed pitch, which makes their widths known here.
_WIDTH, _HEIGHT, _AXES = 360, 280, Bbox.from_bounds(52, 38, 300, 208)
_FONT_SIZE, _PITCH, _MARKER = 9, 0.62, 14
_DISTANCES = (9, 20, 34, 50, 70)
_DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1))


def frontier_picture(figures: Figures) -> str:
    points = {index: (cost[1], cost[0]) for index, cost in enumerate(figures.costs) if cost}
    best = sorted(point for index, point in points.items() if figures.on_frontier[index])
    with figure(_WIDTH / 72, _HEIGHT / 72) as picture:
        picture.set_layout_engine("none")
        picture.set_dpi(72)  # So that positions on the picture are in points.
        axes = picture.add_axes(_AXES.transformed(picture.transFigure.inverted()).bounds)

        def mark(label: str, chosen: Iterable[int], marker: str, **style: Any) -> None:
            if own := [points[index] for index in chosen]:
                axes.plot(*zip(*own, strict=True), marker, label=label, **style)

        axes.step(*zip(*best, strict=True), "o-", where="post", color=PALETTE[0], label="frontier")
        mark("beaten on both", (at for at in points if not figures.on_frontier[at]), "x", color="0.45", ms=5)
        mark("baseline", points.keys() & {0}, "s", color="black", fillstyle="none", ms=11)
        worse = (at for at in points if figures.learning[at].is_worse)
        mark("worse loss than the baseline", worse, "o", color=PALETTE[3], fillstyle="none", ms=11)
        across, up = (_limits(values) for values in zip(*points.values(), strict=True))
        memory = "peak memory" + " of all devices" * figures.several_devices
        axes.set(xlabel=f"{memory} (MiB)", ylabel=figures.time_unit, xlim=across, ylim=up)
        picture.legend(loc="upper center", ncols=2, fontsize=9, borderaxespad=0)
        named = sorted(points, key=lambda at: (at != 0, not figures.on_frontier[at]))
        if len(points) > _MOST_ALL_NAMED:
            named = [at for at in named if not at or figures.on_frontier[at]][:_MOST_ALL_NAMED]
        _name(axes, [(figures.labels[at], points[at]) for at in named], points.values(), _steps(best))
        return to_svg(picture)


def _steps(best: Sequence[Point]) -> list[Point]:
    """The corners of the frontier's line."""
    return [(x, best[max(at - back, 0)][1]) for at, (x, _) in enumerate(best) for back in (1, 0)]


def _name(
    axes: Axes, names: Sequence[tuple[str, Point]], points: Iterable[Point], corners: Sequence[Point]
) -> None:
    """Puts each name in the nearest free place. One that has none is left out, rather than cover anything."""
    place = axes.transData.transform
    markers = [Bbox([at, at]).padded(_MARKER / 2) for at in place(list(points))]
    boxes: list[Bbox] = []
    lines = [Path(place(corners))]

    def is_free(box: Bbox, leader: Path) -> bool:
        return (
            _AXES.contains(*box.min)
            and _AXES.contains(*box.max)
            and not box.count_overlaps([*markers, *boxes])
            and not any(line.intersects_bbox(box, filled=False) for line in lines)
            and not _crosses(leader, boxes)
        )

    for name, point in names:
        text, at = one_line(name, _LONGEST_LABEL), place(point)
        free = [it for it in _places(at, cell_len(text) * _FONT_SIZE * _PITCH) if is_free(*it)]
        if not free:
            continue
        others = [marker for marker in markers if not marker.contains(*at)]
        box, leader = next((it for it in free if not _crosses(it[1], others)), free[0])
        style = {"family": "monospace", "size": _FONT_SIZE, "ha": "center", "va": "center"}
        axes.text(box.x0 + box.width / 2, box.y0 + box.height / 2, text, style, transform=None)
        axes.plot(*axes.transData.inverted().transform(leader.vertices).T, color="0.6", lw=0.6, zorder=1)
        boxes.append(box)
        lines.append(leader)


def _crosses(line: Path, boxes: Iterable[Bbox]) -> bool:
    return any(line.intersects_bbox(box, filled=False) for box in boxes)


def _places(at: ndarray, width: float) -> Iterable[tuple[Bbox, Path]]:
    """Boxes around a point, nearest first, each with a line from the point to it."""
    height = _FONT_SIZE + 4
    for distance in _DISTANCES:
        for right, up in _DIRECTIONS:
            reach = distance if distance == _DISTANCES[0] else distance / math.hypot(right, up)
            x, y = at[0] + right * reach, at[1] + up * reach
            left, bottom = x + (right - 1) * width / 2, y + (up - 1) * height / 2
            yield Bbox.from_bounds(left, bottom, width, height), Path([tuple(at), (x, y)])


def _limits(values: Sequence[float]) -> tuple[float, float]:
    """Room for names, and enough range that a difference of 1% looks small."""
    margin = max(0.2 * (max(values) - min(values)), 0.1 * max(values)) or 1
    return max(min(values) - margin, 0), max(values) + margin
