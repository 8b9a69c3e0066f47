"""Runs by peak memory and time, with the frontier that none of them beats."""

from __future__ import annotations

from collections.abc import Sequence

from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.tables import one_line

_LONGEST_LABEL = 24
# As shares of the axes: a label's height, and a letter's width.
_LINE, _LETTER = 0.075, 0.017


def frontier_picture(
    labels: Sequence[str],
    costs: Sequence[tuple[float, float] | None],
    on_frontier: Sequence[bool | None],
    time_unit: str,
) -> str:
    """`costs` are time and MiB. The first run is the baseline."""
    points = {index: (cost[1], cost[0]) for index, cost in enumerate(costs) if cost}
    best = sorted(point for index, point in points.items() if on_frontier[index])
    beaten = [point for index, point in points.items() if not on_frontier[index]]
    right, top = (1.25 * max(values) or 1 for values in zip(*points.values(), strict=True))
    with figure(5.2, 3.2) as picture:
        axes = picture.subplots()
        axes.set(xlabel="peak memory (MiB)", ylabel=time_unit, xlim=(0, right), ylim=(0, top))
        if beaten:
            axes.plot(*zip(*beaten, strict=True), "x", color="0.45", markersize=5, label="beaten on both")
        axes.step(*zip(*best, strict=True), "o-", where="post", color=PALETTE[0], label="frontier")
        if 0 in points:
            axes.plot(*points[0], "s", color="black", fillstyle="none", markersize=11, label="baseline")
        axes.legend(loc="lower left")
        # The baseline and the frontier are named first, and a name that would cover another is left out.
        taken: list[tuple[float, float, float]] = []
        for index in sorted(points, key=lambda at: (at != 0, not on_frontier[at])):
            if len(points) > 12 and index and not on_frontier[index]:
                break
            text, (x, y) = one_line(labels[index], _LONGEST_LABEL), points[index]
            half = len(text) * _LETTER / 2
            middle = min(max(x / right, half), 1 - half)
            for height in (y / top + 0.06, y / top - 0.07):
                if all(abs(middle - a) > half + c or abs(height - b) > _LINE for a, b, c in taken):
                    taken.append((middle, height, half))
                    place = {"ha": "center", "va": "center", "transform": axes.transAxes}
                    axes.text(middle, height, text, place, size=9, in_layout=False)
                    break
        return to_svg(picture)
