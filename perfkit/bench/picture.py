"""Draws a sweep's ratios, with a band for each layer and batch size, and a marker for each variant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from perfkit.bench.ratios import CaseRatios
from perfkit.formats.bench_config import CONTROL
from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.tables import one_line

_MARKERS = "osD^vPX<>"  # Shapes tell the variants apart where colours cannot.
_WIDTH, _LINE_HEIGHT, _NAME_LENGTH, _LEGEND_COLUMNS = 9.0, 0.11, 32, 4


def ratios_svg(groups: Mapping[tuple[str, int], Mapping[str, CaseRatios]], names: Sequence[str]) -> str:
    variants = [name for name in names if name != CONTROL] or [CONTROL]
    styles: dict[str, dict[str, Any]] = {
        name: {"color": PALETTE[at % len(PALETTE)], "marker": _MARKERS[at % len(_MARKERS)], "markersize": 5}
        for at, name in enumerate(variants)
    }
    band = len(variants) + 1
    bands = max(len(groups), 1)
    height = 1.3 + 0.25 * (len(variants) // _LEGEND_COLUMNS) + _LINE_HEIGHT * band * bands
    with figure(_WIDTH, height) as picture:
        panels = dict(zip(("time", "memory"), picture.subplots(1, 2, sharey=True), strict=True))
        for what, axes in panels.items():
            for at, group in enumerate(groups.values()):
                if at % 2 == 0:
                    axes.axhspan(at * band, (at + 1) * band, color="#f2f2f2", linewidth=0)
                for line, name in enumerate(variants, start=1):
                    if name in group:
                        _draw(axes, group[name], what, at * band + line, styles[name])
            _finish(axes, "Time" if what == "time" else "Peak memory")
        labels = [f"{one_line(layer, _NAME_LENGTH)}, batch {size}" for layer, size in groups]
        panels["time"].set_yticks([(at + 0.5) * band for at in range(len(labels))], labels, fontsize=9)
        panels["time"].set_ylim(band * bands, 0)
        picture.legend(
            [Line2D([], [], linestyle="", **style) for style in styles.values()],
            [one_line(name, _NAME_LENGTH) for name in variants],
            loc="outside upper left",
            ncols=min(len(variants), _LEGEND_COLUMNS),
        )
        return to_svg(picture)


def _draw(axes: Axes, row: CaseRatios, what: str, y: float, style: dict) -> None:
    if ratio := getattr(row, what):
        if ratio.low is not None:
            axes.plot([ratio.low, ratio.high], [y, y], color=style["color"], linewidth=1.2)
        axes.plot([ratio.value], [y], **style)
    elif row.case.status != "not applicable":
        missing = "no ratio" if row.case.result else row.case.status
        text = f"{one_line(row.case.variant, _NAME_LENGTH)}: {missing}"
        axes.text(0.99, y, text, transform=axes.get_yaxis_transform(), ha="right", va="center", fontsize=7)


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(f"{title}, as a ratio to the control", fontsize=10)
    axes.axvline(1, color="#555555", linewidth=0.8, zorder=1.5)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    low, high = min(low, 0.45), max(high, 2.2)
    axes.set_xlim(low, high)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.grid(axis="x", color="#dddddd", linewidth=0.6)
    axes.tick_params(axis="y", length=0)
