"""Tuning under `PipelineStrategy`."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable
from typing import Any

from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.runtime.process_groups import is_lost_contact
from perfkit.tracking.store import brief
from perfkit.training.strategies.pipeline.watchdog import Watchdog
from perfkit.training.tuning.ground import Ground, Item
from perfkit.training.tuning.split_adviser import SplitAdviser

_MEMORY_MARGIN = 0.85  # A rank that ran out would strand the others.


class _FaultOnAllRanks(PerfkitError):
    """Every rank raises it at the same point."""


class PipelineGround(Ground):
    can_run_again = False

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self.devices = [self._strategy.root_device]

    def obstacle(self) -> str | None:
        return None if self._trainer.world_size > 1 else "there is one rank. Give the Trainer more devices"

    def in_force(self) -> PlacementPlan | None:
        return self._strategy.plan if self._strategy.pipeline.split is not None else None

    def can_run(self, plan: PlacementPlan) -> bool:
        own, cuts = self._strategy.plan, self._strategy.pipeline.findings.outline.cuts

        def setting(plan: PlacementPlan) -> tuple[Any, ...]:
            return plan.model, plan.devices, len(plan.split or ()), plan.schedule, plan.microbatches

        return setting(plan) == setting(own) and all(name in cuts for name in plan.split or ())

    def study(self, batch: Any, batch_idx: int) -> SplitAdviser:
        pipeline = self._strategy.pipeline
        first = max(1, sum(map(math.prod, self._strategy.plan.input_shapes)))

        def margin() -> float:
            """Peaks are predicted for the first batch, and later ones may be larger."""
            return _MEMORY_MARGIN * first / max(first, self.largest_batch)

        wire = pipeline.wire
        meeting = wire.broadcast(f"perfkit/{uuid.uuid4().hex}", 0)
        try:
            return SplitAdviser(pipeline.costs(batch), pipeline.plan_of, margin)
        except (
            Exception
        ) as error:  # The others may be inside a collective, so they are asked through the store.
            watchdog = Watchdog(meeting, wire.rank, wire.size, lambda: None)
            if watchdog.all_fail_too(error, may_meet=not is_lost_contact(error)):
                raise _FaultOnAllRanks(brief(error)) from error
            raise

    def move(self, plan: PlacementPlan) -> None:
        self._strategy.pipeline.move_to(tuple(plan.split or ()))

    def keep(self, plan: PlacementPlan) -> None:
        self._strategy.plan = plan

    def describe(self, plan: PlacementPlan) -> str:
        return f"cut before {', '.join(plan.split or ())}"

    def stage_ms(self) -> list[float] | None:
        times = self._strategy.pipeline.last_step
        return None if times is None or times.extra_work else list(times.stage_ms)

    def survives(self, fault: Exception) -> bool:
        """A rank that stopped tuning alone would leave the others waiting, or a weight half moved."""
        return isinstance(fault, _FaultOnAllRanks)

    def from_all_ranks(self, read: Callable[[], Item]) -> list[Item]:
        try:
            own: tuple[Item | None, str | None] = read(), None
        except Exception as error:
            own = None, brief(error)
        items, faults = zip(*self._strategy.pipeline.wire.everyones(own), strict=True)
        if fault := next(filter(None, faults), None):
            raise _FaultOnAllRanks(fault)
        return list(items)

    def decided_once(self, decide: Callable[[], Item]) -> Item:
        decide_here: Callable[[], Any] = decide if self._trainer.is_global_zero else lambda: None
        return self.from_all_ranks(decide_here)[0]
