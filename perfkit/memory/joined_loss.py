"""Measures a step in micro-batches whose loss joins the rows, as a contrastive one does.

That loss runs on the whole batch and may grow with the square of its rows, which no dry run on a few shows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perfkit.core.trees import shapes_in
from perfkit.core.warn import WarnOnce
from perfkit.errors import BudgetError
from perfkit.formats.sizes import format_size
from perfkit.memory.budget import AIM, as_argument
from perfkit.memory.controller import Controller
from perfkit.memory.growth import Shapes, is_covered

_NOISE = 1.02


class JoinedLossCheck:
    """Refuses a first step that passed the limit, before any weight changes, and warns of a later one."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._warn = limit, WarnOnce()
        self._measured: list[Shapes] = []

    @contextmanager
    def around(self, controller: Controller, batch: Any, is_first: bool) -> Iterator[None]:
        shapes = shapes_in(batch)
        meter = None if self._limit is None or is_covered(shapes, self._measured) else controller.meter(batch)
        if self._limit is None or meter is None or not meter.start():
            yield
            return
        try:
            yield
        finally:
            allocations = meter.stop_for_trace()
        self._measured.append(shapes)
        peak = max(allocations.reading().peak_bytes.values(), default=0) if allocations else 0
        if not any(optimizer.state for optimizer in controller.context.optimizers()):  # It is yet to come.
            room = controller.headroom_for(batch).under(controller.holdings)
            peak += max(room.costs.optimizer_state.values(), default=0)
        if peak > _NOISE * self._limit:
            least = math.ceil(peak / AIM)
            message = (
                f"max_memory={format_size(self._limit)} cannot be met: the step takes {format_size(peak)} in "
                "micro-batches, since its loss needs all the rows at once. It needs at least "
                f'max_memory="{as_argument(least)}", or a smaller batch.'
            )
            if is_first:
                raise BudgetError(message, least)
            self._warn(f"Training goes on. {message}", "unmet")
