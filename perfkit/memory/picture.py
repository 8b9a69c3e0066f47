"""A checkpoint plan's picture: memory over the step, what each budget would cost, and what is recomputed."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
from matplotlib.axes import Axes

from perfkit.formats.checkpoint_plan import CheckpointPlan, split_key
from perfkit.formats.sizes import MIB
from perfkit.report.pictures import COLUMN_WIDTH, PALETTE, figure, to_svg
from perfkit.report.placement_picture import shortened

_MOST_LINES, _LINE_HEIGHT, _LINE_LENGTH = 6, 0.19, 56


def checkpoint_picture(plan: CheckpointPlan) -> str:
    lines = _recomputed(plan)
    heights = (4.3, _LINE_HEIGHT * (len(lines) + 1))
    with figure(COLUMN_WIDTH, sum(heights)) as picture:
        above, below = picture.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
        over_the_step, trade_off = above.subplots(2, 1)
        _draw_profiles(over_the_step, plan)
        _draw_curve(trade_off, plan)
        below.text(0.02, 0.95, "\n".join(lines), size=9, va="top", linespacing=1.35, in_layout=False)
        picture.suptitle(f"{shortened(plan.model, 22)}: {plan.share:.2f} of plain's activation peak", size=11)
        return to_svg(picture)


def _recomputed(plan: CheckpointPlan) -> list[str]:
    """Lists what is recomputed. Repeated blocks share a line, so a model of any size takes a few."""
    ops = (split_key(key)[0] for key in plan.recompute)
    kinds = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", module), op) for module, op, _ in ops).most_common()
    lines = [f"Values recomputed: {len(plan.recompute)}"]
    for (module, op), count in kinds[:_MOST_LINES]:
        start = f"  {count} × {shortened(op, 26)} in "
        lines.append(start + shortened(module, _LINE_LENGTH - len(start)))
    if rest := sum(count for _, count in kinds[_MOST_LINES:]):
        lines.append(f"  {rest} others, which the plan's JSON lists")
    if plan.compiler_budget is not None:
        lines.append(f"Compiled code keeps {plan.compiler_budget:.2f} of its activations")
    return lines


def _draw_profiles(axes: Axes, plan: CheckpointPlan) -> None:
    lines = (
        ("plain", plan.plain_profile, PALETTE[3], "--"),
        ("with the plan", plan.profile, PALETTE[0], "-"),
    )
    for label, levels, colour, dashes in lines:
        axes.plot(np.linspace(0, 1, len(levels)), np.divide(levels, MIB), dashes, color=colour, label=label)
    axes.set(xlabel="forward, then backward", ylabel="activations (MiB)", xticks=[], ylim=(0, None))
    axes.legend()


def _draw_curve(axes: Axes, plan: CheckpointPlan) -> None:
    def place(activation_bytes: int, ms: float) -> tuple[float, float]:
        return activation_bytes / max(plan.plain_activation_bytes, 1), 100 * ms / max(
            plan.plain_step_ms, 1e-9
        )

    chosen = place(plan.activation_bytes, plan.recompute_ms)
    points = sorted(place(point.activation_bytes, point.recompute_ms) for point in plan.curve)
    axes.plot(
        [x for x, _ in points],
        [y for _, y in points],
        "o-",
        color="0.45",
        markersize=4,
        label="other budgets",
    )
    axes.plot(*chosen, "*", color=PALETTE[0], markersize=14, label=f"this plan: +{chosen[1]:.0f}% predicted")
    axes.set(xlabel="budget (share of plain's activation peak)", ylabel="added time (%)")
    axes.set(xlim=(0, 1.05), ylim=(0, None))
    axes.legend()
