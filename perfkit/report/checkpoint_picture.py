"""A checkpoint plan's picture: memory over the step, and what each budget would cost."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB
from perfkit.report.pictures import PALETTE, figure, to_svg


def checkpoint_picture(plan: CheckpointPlan) -> str:
    with figure(9, 3.6) as picture:
        over_the_step, trade_off = picture.subplots(1, 2)
        _draw_profiles(over_the_step, plan)
        _draw_curve(trade_off, plan)
        picture.suptitle(f"{plan.model}: activation peak {plan.share:.2f} of plain training's")
        return to_svg(picture)


def _draw_profiles(axes: Axes, plan: CheckpointPlan) -> None:
    lines = (
        ("plain", plan.plain_profile, PALETTE[1], "--"),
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
    axes.plot(*chosen, "*", color=PALETTE[0], markersize=14, label=f"this plan: +{chosen[1]:.0f}%")
    axes.set(xlabel="budget (share of plain's activation peak)", ylabel="predicted added time (%)")
    axes.set(xlim=(0, 1.05), ylim=(0, None))
    axes.legend()
