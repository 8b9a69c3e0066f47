"""Predicts the largest batch that fits, from one traced step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from perfkit.recompute.planning.planner import Planner

_REFINEMENTS = 5


def largest_batches(
    planner: Planner, batch_size: int, room: Sequence[int], batch_bytes: Sequence[int]
) -> tuple[int, int]:
    """Returns the largest batch size that fits without recompute, and with it.

    `room` is the bytes that each device has for the batch and its activations.
    """
    plain = _largest_scale(planner, planner.plain.states, room, batch_bytes)
    least = _largest_scale(planner, planner.least.states, room, batch_bytes)
    if least > 2:  # Weight-sized values matter less in a large batch, so another plan may be smaller.
        states = Planner(planner.graph, scale=least).least.states
        least = max(least, _largest_scale(planner, states, room, batch_bytes))
    return int(plain * batch_size), int(max(plain, least) * batch_size)


def _largest_scale(planner: Planner, states: np.ndarray, room: Sequence[int], batch: Sequence[int]) -> float:
    """Returns by how much the batch can grow under one plan.

    The peak is convex and piecewise linear in the scale, so secants from above close in quickly.
    """

    def excess(scale: float) -> int:
        scaled = Planner(planner.graph, scale=scale)
        limits = [round(free - scale * taken) for free, taken in zip(room, batch, strict=True)]
        return scaled.excess(scaled.solution(states), limits)

    far = 8.0 * max(1.0, max(room) / max(planner.solution(states).activation_bytes, 1))
    points = [(scale, excess(scale)) for scale in (2 * far, far)]
    for _ in range(_REFINEMENTS):
        (earlier, earlier_excess), (scale, scale_excess) = points[-2:]
        if scale_excess == earlier_excess or abs(scale - earlier) < 0.005 * scale:
            break
        scale -= scale_excess * (scale - earlier) / (scale_excess - earlier_excess)
        if scale <= 0:
            return 0.0
        points.append((scale, excess(scale)))
    scale, left_over = points[-1]
    return scale if left_over <= 0.01 * max(room) else 0.0
