"""Tuning under `PipelineStrategy`."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable
from typing import Any

from perfkit._torch.distributed import default_store
from perfkit.distributed.agreement import FailedOnAllRanks, all_ranks_arrive, run_on_all_ranks
from perfkit.distributed.group import Group
from perfkit.distributed.process_groups import is_lost_contact
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.pipeline.planning.schedules import Variant
from perfkit.pipeline.planning.split_proposer import SplitProposer
from perfkit.pipeline.session import Pipeline
from perfkit.tracking.trouble import short_error
from perfkit.trainer.protocols import Item, TunableStrategy

_WAIT_S = 3.0
_MEMORY_MARGIN = 0.85  # A rank that ran out would strand the others.


class TunablePipeline(TunableStrategy):
    """Lets the tuner change a pipeline's cuts, schedule and count of micro-batches."""

    can_run_again = False

    def __init__(self, pipeline: Pipeline, group: Group) -> None:
        self._pipeline, self._group, self.devices = pipeline, group, [group.device]

    def unsupported_reason(self) -> str | None:
        if self._group.size > 1 and self._pipeline.ranks == 1:
            return "each replica has one rank. Give the Trainer more devices, or the strategy fewer replicas"
        return None if self._group.size > 1 else "there is one rank. Give the Trainer more devices"

    def current_plan(self) -> PlacementPlan | None:
        return self._pipeline.current_plan

    def can_run(self, plan: PlacementPlan) -> bool:
        own, stages = self._pipeline.current_plan, self._pipeline.stages
        assert own is not None and stages is not None

        def settings(plan: PlacementPlan) -> tuple[Any, ...]:
            return (
                plan.model,
                plan.devices,
                len(plan.split or ()),
                self._pipeline.may_change_count or plan.microbatches,
            )

        return settings(plan) == settings(own) and set(plan.split or ()) <= set(stages.structure.calls.cuts)

    def build_proposer(self, batch: Any, batch_idx: int) -> SplitProposer:
        pipeline, group = self._pipeline, self._group
        assert pipeline.current_plan is not None
        first = max(1, sum(map(math.prod, pipeline.current_plan.input_shapes)))

        def margin() -> float:
            """Peaks are predicted for the first batch, and later ones may be larger."""
            return _MEMORY_MARGIN * first / max(first, self.largest_batch)

        name = group.broadcast(f"perfkit/{uuid.uuid4().hex}", 0)
        try:
            return SplitProposer(pipeline.variants(batch, batch_idx), pipeline.plan_of, margin)
        except Exception as error:
            # The others may be inside a collective, so they are asked through the store.
            if not is_lost_contact(error) and all_ranks_arrive(default_store(), name, group.size, _WAIT_S):
                raise FailedOnAllRanks(short_error(error)) from error
            raise

    def move(self, plan: PlacementPlan) -> None:
        self._pipeline.move_to(
            tuple(plan.split or ()), Variant(plan.microbatches or 1, plan.schedule or "1f1b")
        )

    def keep(self, plan: PlacementPlan) -> None:
        self._pipeline.current_plan = plan

    def describe(self, plan: PlacementPlan) -> str:
        return (
            f"cut before {', '.join(plan.split or ())}; {plan.schedule} in {plan.microbatches} micro-batches"
        )

    def stage_ms(self) -> list[float] | None:
        times = self._pipeline.last_step
        return None if times is None or times.extra_work else list(times.stage_ms)

    def survives(self, fault: Exception) -> bool:
        """A rank that stopped tuning alone would leave the others waiting, or a weight half moved."""
        return isinstance(fault, FailedOnAllRanks)

    def run_on_all_ranks(self, action: Callable[[], Item]) -> list[Item]:
        return run_on_all_ranks(self._group, action)

    def run_on_rank_0(self, action: Callable[[], Item]) -> Item:
        here: Callable[[], Any] = action if self._group.rank == 0 else lambda: None
        return self.run_on_all_ranks(here)[0]
