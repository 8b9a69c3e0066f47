"""Draws a memory plan: the plain peak by part, what each technique saves, and what other limits cost."""

from __future__ import annotations

from matplotlib.axes import Axes

from perfkit.formats.memory_plan import GRADES, MemoryPlan
from perfkit.formats.sizes import MIB, format_size
from perfkit.report.pictures import COLUMN_WIDTH, PALETTE, figure, to_svg
from perfkit.report.placement_picture import shortened

_ROW_HEIGHT, _LINE_HEIGHT, _CURVE_HEIGHT = 0.4, 0.19, 2.7
_MOST_PARTS, _LEAST_PART = 6, 0.01  # The rest is drawn as one.
_PART_COLOURS = (*PALETTE[:2], *PALETTE[3:7])
_SAVED, _GREY = PALETTE[2], "0.45"
_MARKERS = dict(zip(GRADES, ("o", "s", "^"), strict=True))


def budget_picture(plan: MemoryPlan) -> str:
    parts = _parts(plan)
    rows, lines = len(plan.savings) + 2, (len(parts) + 1) // 2
    heights = (_ROW_HEIGHT * rows + _LINE_HEIGHT * lines + 0.6, _CURVE_HEIGHT)
    with figure(COLUMN_WIDTH, sum(heights) + 0.5) as picture:
        above, below = picture.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
        bars, curve = above.subplots(), below.subplots()
        _draw_parts(bars, parts)
        if parts:
            above.legend(loc="outside upper left", ncols=2, fontsize=9, handlelength=1, columnspacing=1)
        _draw_savings(bars, plan)
        _draw_curve(curve, plan)
        for axes in (bars, curve):
            _draw_limit(axes, plan)
        below.legend(loc="outside lower center", ncols=2, fontsize=9)
        title = f"{shortened(plan.model, 22)}: {plan.share:.2f} of plain's whole peak"
        picture.suptitle(f"{title}\nResults: {plan.exactness}", size=11)
        return to_svg(picture)


def _parts(plan: MemoryPlan) -> list[tuple[str, int, str]]:
    """Returns the name, size and colour of each part of the plain peak, largest first."""
    parts = sorted(plan.plain_parts.items(), key=lambda part: -part[1])[:_MOST_PARTS]
    large = [part for part in parts if part[1] >= _LEAST_PART * plan.plain_peak_bytes]
    drawn = [(name, size, colour) for (name, size), colour in zip(large, _PART_COLOURS, strict=False)]
    rest = plan.plain_peak_bytes - sum(size for _, size in large)
    return [*drawn, ("the rest", rest, "0.75")] if rest else drawn


def _draw_parts(axes: Axes, parts: list[tuple[str, int, str]]) -> None:
    left = 0
    for name, size, colour in parts:
        label = f"{shortened(name, 23)} {format_size(size)}"
        axes.barh(0, size / MIB, 0.6, left / MIB, color=colour, label=label)
        left += size


def _draw_savings(axes: Axes, plan: MemoryPlan) -> None:
    """Each technique's bar spans what it takes off the peak that those above it leave."""
    level, labels = plan.plain_peak_bytes, [f"plain\n{format_size(plan.plain_peak_bytes)}"]
    for row, saving in enumerate(plan.savings, 1):
        saved = saving.saved_bytes
        level -= saved
        colour = _SAVED if saved >= 0 else PALETTE[7]
        axes.barh(row, saved / MIB, 0.6, level / MIB, color=colour, edgecolor=colour, linewidth=0.8)
        change = f"{'−' * (saved > 0)}{'+' * (saved < 0)}{format_size(abs(saved))}"
        labels.append(f"{saving.technique}\n{change}, +{saving.added_ms:,.1f} ms")
    axes.barh(len(labels), plan.peak_bytes / MIB, 0.6, color=_GREY)
    labels.append(f"this plan\n{format_size(plan.peak_bytes)}, +{plan.added_ms:,.1f} ms")
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()


def _draw_curve(axes: Axes, plan: MemoryPlan) -> None:
    def place(peak_bytes: int, ms: float) -> tuple[float, float]:
        return peak_bytes / MIB, 100 * ms / plan.plain_step_ms if plan.plain_step_ms else 0.0

    points = sorted((*place(point.peak_bytes, point.added_ms), point.exactness) for point in plan.curve)
    # Between two points, a limit costs what the leaner one does.
    axes.step([x for x, *_ in points], [y for _, y, _ in points], where="post", color="0.7", linewidth=1)
    for grade, marker in _MARKERS.items():
        if own := [(x, y) for x, y, exactness in points if exactness == grade]:
            face = _GREY if grade == GRADES[0] else "white"
            style = {"color": _GREY, "markerfacecolor": face, "markersize": 4.5, "clip_on": False}
            axes.plot(*zip(*own, strict=True), marker, label=f"other limits: {grade}", **style)  # type: ignore[arg-type]
    chosen = place(plan.peak_bytes, plan.added_ms)
    label = f"this plan: +{chosen[1]:,.0f}% predicted"
    axes.plot(*chosen, "*", color=PALETTE[0], markersize=14, label=label, clip_on=False, zorder=3)
    axes.set(ylabel="added time (%)", ylim=(0, max(axes.get_ylim()[1], 1)))


def _draw_limit(axes: Axes, plan: MemoryPlan) -> None:
    """A limit far above the plain peak, such as all of a machine's memory, is only named."""
    most, limit = max(plan.plain_peak_bytes, plan.peak_bytes, 1), plan.limit_bytes
    if limit is not None:
        is_near = limit <= 1.5 * most
        most = max(most, limit) if is_near else most
        label = f"limit: {format_size(limit)}" + ", off the scale" * (not is_near)
        axes.axvline(limit / MIB, color=PALETTE[7], linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="whole peak (MiB)", xlim=(0, 1.04 * most / MIB))
