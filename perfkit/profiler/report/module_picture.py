"""Each module's time and the bytes that it keeps for backward, as bars."""

from __future__ import annotations

import warnings

import numpy as np

from perfkit.formats.sizes import MIB
from perfkit.formats.step_profile import ModuleCost, StepProfile
from perfkit.profiler.report.module_groups import OUTSIDE, grouped
from perfkit.report.pictures import COLUMN_WIDTH, PALETTE, figure, to_svg
from perfkit.report.tables import printable

_ROWS, _NAME_LENGTH = 16, 34
# Dark, light and hatched, so that they stay apart in grey.
_PASSES = (
    ("forward", {"color": "#004A75"}),
    ("backward", {"color": "#9CD3F2"}),
    ("recompute", {"color": PALETTE[1], "hatch": "/////"}),
)


def module_picture(profile: StepProfile) -> str:
    rows = grouped(profile.modules, _ROWS)
    places, total_ms = np.arange(len(rows)), sum(row.ms for row in rows) or 1
    # A name in a script that the font lacks is drawn with boxes, and stands whole in the table.
    with figure(COLUMN_WIDTH, 1.3 + 0.36 * len(rows)) as picture, warnings.catch_warnings(action="ignore"):
        time, memory = picture.subplots(1, 2, sharey=True, width_ratios=(2, 1))
        ends = np.zeros(len(rows))
        for name, style in _PASSES:
            ms = np.array([getattr(row, f"{name}_ms") for row in rows])
            if ms.any() or name != "recompute":
                bars = time.barh(places, ms, 0.7, ends, label=name, edgecolor="black", linewidth=0.4, **style)
                ends = ends + ms
        time.bar_label(bars, [f"{row.ms / total_ms:.0%}" for row in rows], padding=2, fontsize=9)
        most = max(row.kept_bytes for row in rows)
        unit, scale = ("GiB", 2**30) if most >= 2**31 else ("MiB", MIB) if most >= MIB else ("KiB", 2**10)
        memory.barh(places, [row.kept_bytes / scale for row in rows], 0.7, color="#707070")
        time.set(xlim=(0, 1.25 * ends.max() or 1), ylim=(len(rows) - 0.4, -0.6))
        memory.set_xlim(0, 1.05 * most / scale or 1)
        time.set_yticks(places, [_label(row) for row in rows], linespacing=1.15)
        for axes, label, ticks in ((time, "ms a step", 4), (memory, f"{unit} kept", 3)):
            axes.set_xlabel(label, fontsize=9)
            axes.locator_params(axis="x", nbins=ticks)
            axes.tick_params(labelsize=9)
            axes.tick_params(axis="y", length=0)
            axes.grid(axis="x", color="#dddddd")
            axes.set_axisbelow(True)
        title = f"{_short(profile.model)}: {len(profile.modules)} modules, each without its children"
        picture.legend(loc="outside upper center", ncols=3, fontsize=9, title=title, title_fontsize=10)
        return to_svg(picture)


def _label(row: ModuleCost) -> str:
    return _short(row.name) + (f"\n{_short(row.kind)}" if row.kind and row.name != OUTSIDE else "")


def _short(name: str) -> str:
    """Shortens a module's path from the front, since its end says the most."""
    name = printable(name).replace("\n", " ")
    return name if len(name) <= _NAME_LENGTH else f"…{name[1 - _NAME_LENGTH :]}"
