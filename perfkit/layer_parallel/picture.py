"""Draws a parallel plan as devices by time."""

from __future__ import annotations

from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from perfkit.formats.parallel_plan import SPLITS, ParallelPlan, PlannedLayer
from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.placement_picture import shortened
from perfkit.report.tables import printable

_COLOURS = dict(zip(("sample", *(by for by in SPLITS if by != "sample")), PALETTE, strict=False))
_COLOURS |= {"moving inputs": "#D9D9D9", "synchronising": "#595959"}
_NAMED_FROM = 1 / 80  # of the step


def parallel_svg(plan: ParallelPlan) -> str:
    """Returns the picture. A plan without times is drawn with one unit for each layer."""
    timed = plan.predicted_ms is not None
    bars: list[tuple[str, float, float, PlannedLayer]] = []
    for index, layer in enumerate(plan.layers):
        start, length = (layer.start_ms, layer.compute_ms) if timed else (index, 1)
        bars += [
            (layer.split.by, start, length, layer),
            ("synchronising", start + length, layer.sync_ms, layer),
        ]
        # Moves go underneath: a join's began as each of its branches ended.
        bars.insert(0, ("moving inputs", start - layer.transfer_ms, layer.transfer_ms, layer))
    bars = [bar for bar in bars if bar[2] > 0]
    end = max((start + length for _, start, length, _ in bars), default=1.0)
    height = min(7.0, 2.6 + 0.3 * plan.devices)
    with figure(12, height) as picture:
        axes = picture.subplots()
        corners = []
        for kind, start, length, layer in bars:
            top, bottom = layer.split.first - 0.47, layer.split.ranks.stop - 0.53
            corners.append([(start, top), (start + length, top), (start + length, bottom), (start, bottom)])
            if kind in SPLITS and length > end * _NAMED_FROM:
                room = int((height - 1.3) * 16 * layer.split.devices / plan.devices)
                name = shortened(printable(layer.name), room) if room > 5 else ""
                centre = start + length / 2, (top + bottom) / 2
                axes.text(*centre, name, rotation=90, ha="center", va="center", size=7, color="white")
        colours = [_COLOURS[bar[0]] for bar in bars]
        axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="white", linewidths=0.25))
        label = "milliseconds, forward and backward together" if timed else "layers"
        axes.set(xlim=(0, end), ylim=(plan.devices - 0.5, -0.5), xlabel=label, ylabel="device")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
        title = printable(str(plan).partition("\n")[0])
        if "data_parallel" in plan.searches_ms:
            title += f"; data parallel {plan.searches_ms['data_parallel']:.2f} ms"
        axes.set_title(title, size=10)
        shown = {bar[0] for bar in bars}
        keys = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items() if kind in shown]
        picture.legend(handles=keys, loc="outside lower center", ncols=max(1, len(keys)))
        return to_svg(picture)
