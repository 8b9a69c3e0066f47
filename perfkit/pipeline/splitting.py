"""Chooses where to cut the model, and moves the weights there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from perfkit.errors import BudgetError, PerfkitError
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import format_size
from perfkit.pipeline.inspection import StepStructure
from perfkit.pipeline.planning.call_sequence import CallSequence, Split, StageLayout
from perfkit.pipeline.planning.schedules import most_in_flight
from perfkit.pipeline.request import PipelineRequest
from perfkit.pipeline.runtime.stage import Stages
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer.protocols import StageFacts

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class SplitStages:
    """A split that the weights have moved to, with all that a batch needs to run under it."""

    structure: StepStructure
    split: Split
    layout: StageLayout
    schedule: Stages
    facts: list[StageFacts]

    @property
    def count(self) -> int:
        return len(self.split) + 1

    def written_weights(self, stage: int) -> list[str]:
        """Returns the parameters that the step writes in that stage."""
        calls, span = self.structure.calls, self.structure.calls.spans(self.split)[stage]
        return [
            name for name in self.structure.written_weights if any(at in span for at in calls.readers[name])
        ]

    def under(self, schedule: Stages) -> SplitStages:
        return replace(self, schedule=schedule, facts=_facts(self.structure.calls, self.split, schedule))


def given_split(model: SharedModel, structure: StepStructure, request: PipelineRequest, stages: int) -> Split:
    """Returns the cuts that the user named, each as the first unit that runs in the named module."""
    within = {name: set(module.modules()) for name, module in request.named_modules(model.module).items()}
    given = [(name, {at for at, unit in model.units.items() if unit in within[name]}) for name in within]
    return structure.calls.resolve(given)[: stages - 1]


def fastest_split(costs: PipelineCosts, has_memory_policy: bool) -> Split:
    """Returns the fastest split that fits, or raises."""
    overflow, _, split = costs.ranked()[0]
    if overflow:
        peaks = costs.predict(split).peak_bytes
        rank = max(range(costs.ranks), key=lambda rank: peaks[rank] - costs.capacity_bytes[rank])
        raise BudgetError(
            f"No split of {costs.calls.model} fits in memory. Under the nearest, {list(split)}, "
            f"rank {rank} needs {format_size(peaks[rank])} and has "
            f"{format_size(costs.capacity_bytes[rank])}. "
            "Use more ranks, more micro-batches or a smaller batch"
            + ("." if has_memory_policy else ", or give the Trainer perfkit.ActivationCheckpointing()."),
            peaks[rank],
        )
    return split


def move_weights(
    model: SharedModel, structure: StepStructure, names: Sequence[str], schedule: Stages
) -> SplitStages:
    """Collective, between batches. Gradients and optimizer state go with their weights."""
    if len(names) != schedule.count - 1:
        raise PerfkitError(f"split={list(names)} does not make {schedule.count} stages. Correct it.")
    weights, ranks = model.weights, model.group.size
    structure = model.replicas.column.broadcast(structure, 0)  # Another batch may take another path.
    split = structure.calls.resolve([(name, {name}) for name in names])
    layout = structure.calls.layout(split, ranks)
    weights.move({name: tuple(sorted(own)) for name, own in layout.holders.items()}, model.trainer.optimizers)
    weights.buffer_homes = {name: own[0] for name, own in layout.holders.items()}
    weights.attribute_homes = {
        (path, attribute): layout.homes[unit] % ranks for unit, path, attribute in structure.unit_attributes
    }
    return SplitStages(structure, split, layout, schedule, _facts(structure.calls, split, schedule))


def _facts(calls: CallSequence, split: Split, schedule: Stages) -> list[StageFacts]:
    in_flight = [most_in_flight(order) for order in schedule.orders()]  # by rank
    crossing = [0, *(calls.positions[calls.cuts[name]].crossing_bytes for name in split), 0]
    plain_bytes = schedule.microbatches * sum(position.saved_bytes for position in calls.positions)
    count, ranks = schedule.count, len(in_flight)
    fixed = [(in_flight[at % ranks] + 1) * sum(crossing[at : at + 2]) for at in range(count)]
    fixed[-1] += calls.tail_bytes
    return [
        StageFacts(at, at + ranks >= count, in_flight[at % ranks], fixed[at], plain_bytes)
        for at in range(count)
    ]


def rank_with_all_weights(model: SharedModel) -> int | None:
    """Returns a rank that holds nearly the whole model, because it shares other stages' weights."""
    total = sum(weight.nbytes for weight in model.weights)
    for rank in range(model.group.size):
        held = [weight for weight in model.weights if rank in weight.holders]
        shared = sum(weight.nbytes for weight in held if len(weight.holders) > 1)
        if sum(weight.nbytes for weight in held) > _NEARLY_ALL * total and shared > total / 4:
            return rank
    return None


def describe_split(
    structure: StepStructure, split: Sequence[str], ranks: int, costs: PipelineCosts | None, **fields: Any
) -> PlacementPlan:
    stages = structure.calls.layout(tuple(split), ranks).stages
    prediction = None if costs is None else costs.predict(split)
    return PlacementPlan(
        model=structure.calls.model,
        input_shapes=structure.input_shapes,
        devices=[f"rank{rank}" for rank in range(ranks)],
        placement={name: stage % ranks for (name, repeat), stage in stages.items() if not repeat},
        split=list(split),
        predicted_ms=prediction and prediction.ms,
        predicted_peak_bytes=prediction and prediction.peak_bytes,
        **fields,
    )
