"""Runs by peak memory and time, with the frontier that none of them beats."""

from __future__ import annotations

from collections.abc import Sequence

from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.tables import one_line

_LONGEST_LABEL, _MOST_ALL_NAMED = 24, 12
_LABEL = {"ha": "center", "va": "center", "size": 9, "bbox": {"color": "white", "alpha": 0.8, "pad": 0.5}}
# As shares of the axes: a label's height, and a letter's width.
_LINE, _LETTER = 0.08, 0.018


def frontier_picture(
    labels: Sequence[str],
    costs: Sequence[tuple[float, float] | None],
    on_frontier: Sequence[bool | None],
    time_unit: str,
) -> str:
    """Draws the runs by their `costs`, which are time and MiB. The first run is the baseline."""
    points = {index: (cost[1], cost[0]) for index, cost in enumerate(costs) if cost}
    best = sorted(point for index, point in points.items() if on_frontier[index])
    beaten = [point for index, point in points.items() if not on_frontier[index]]
    with figure(5.2, 3.2) as picture:
        axes = picture.subplots()
        if beaten:
            axes.plot(*zip(*beaten, strict=True), "x", color="0.55", markersize=5, label="beaten on both")
        axes.step(*zip(*best, strict=True), "o-", where="post", color=PALETTE[0], label="frontier")
        if 0 in points:
            axes.plot(*points[0], "s", color="black", fillstyle="none", markersize=11, label="baseline")
        (left, right), (bottom, top) = (_limits(values) for values in zip(*points.values(), strict=True))
        axes.set(xlabel="peak memory (MiB)", ylabel=time_unit, xlim=(left, right), ylim=(bottom, top))
        picture.legend(loc="outside upper center", ncols=3)
        # The baseline and the frontier are named first, and a name that would cover another is left out.
        taken: list[tuple[float, float, float]] = []
        for index in sorted(points, key=lambda at: (at != 0, not on_frontier[at])):
            if len(points) > _MOST_ALL_NAMED and index and not on_frontier[index]:
                break
            text, (x, y) = one_line(labels[index], _LONGEST_LABEL), points[index]
            half, level = len(text) * _LETTER / 2, (y - bottom) / (top - bottom)
            middle = min(max((x - left) / (right - left), half + 0.01), 1 - half)
            for height in (level - _LINE, level + _LINE):
                if all(abs(middle - a) > half + c or abs(height - b) > _LINE for a, b, c in taken):
                    taken.append((middle, height, half))
                    axes.text(middle, height, text, _LABEL, transform=axes.transAxes, in_layout=False)
                    break
        return to_svg(picture)


def _limits(values: Sequence[float]) -> tuple[float, float]:
    """Room for names, and enough range that a difference of 1% looks small."""
    margin = max(0.2 * (max(values) - min(values)), 0.1 * max(values)) or 1
    return max(min(values) - margin, 0), max(values) + margin
