"""A step as a row of units' calls: where it can be cut, and which rank then holds each weight."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from perfkit.errors import PerfkitError

Call = tuple[str, int]
Split = tuple[str, ...]
_CUTS_SHOWN = 40
# Trainable weights that the first batch leaves unused go to every rank, if they are no more than this.
_SPARE_BYTES, _SPARE_SHARE = 2**20, 0.02


@dataclass
class ModuleCall:
    """A unit's call and the glue after it. A cut comes before the call. Sizes are for one micro-batch."""

    call: Call
    reads: set[str] = field(default_factory=set)  # weights
    why_no_cut: str | None = None
    crossing_bytes: int = 0
    gradient_bytes: int = 0  # what crosses back
    held: tuple[int, frozenset[int]] = (0, frozenset())  # how many values there are, and those that cross
    saved_bytes: int = 0
    workspace_bytes: int = 0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    likeness: object = None  # equal for calls that do the same work
    drops: list[tuple[int, float]] = field(default_factory=list)  # bytes that recompute frees, and its ms


@dataclass(frozen=True)
class WeightInfo:
    """The size and kind of one parameter or buffer."""

    shape: tuple[int, ...]
    nbytes: int
    trainable: bool
    is_buffer: bool


@dataclass(frozen=True)
class StageLayout:
    """Which stage runs each module call, and which ranks hold each weight."""

    stages: dict[Call, int]
    homes: dict[str, int]  # the stage of a unit's call that is not in the sequence
    holders: dict[str, tuple[int, ...]]  # ranks, by weight

    def stage_of(self, call: Call) -> int:
        return self.stages.get(call, self.homes.get(call[0], 0))


@dataclass
class CallSequence:
    """The step's module calls in order, between which a pipeline may be cut."""

    model: str
    positions: list[ModuleCall]
    weights: dict[str, WeightInfo]  # in the model's own order
    unit_weights: dict[str, list[str]]
    tail_bytes: int = 0  # what the last stage holds for its runs on the whole batch

    @cached_property
    def cuts(self) -> dict[str, int]:
        """The valid ones, in order, with their positions."""
        return {
            position.call[0]: at
            for at, position in enumerate(self.positions)
            if at and not position.call[1] and position.why_no_cut is None
        }

    def valid_cuts(self) -> str:
        names = list(map(repr, self.cuts))
        if len(names) > _CUTS_SHOWN:
            names[_CUTS_SHOWN // 2 : -_CUTS_SHOWN // 2] = ["…"]
        return f"These cuts would work: {', '.join(names)}." if names else "No cut of this model would work."

    def resolve(self, given: Sequence[tuple[str, set[str]]]) -> Split:
        """From each name that the user gave, with the units that it is or holds, to the first of those."""
        starts: list[int] = []
        for name, units in given:
            at = next((at for at, position in enumerate(self.positions) if position.call[0] in units), None)
            if at is None:
                cause = "training_step did not call that module on the first batch"
            elif at == 0:
                cause = "it is the first module to run, so stage 0 would be empty"
            elif starts and at <= starts[-1]:
                cause = "it does not run after the cut before it, and cuts go in the order of the step"
            else:
                cause = self.positions[at].why_no_cut or ""
            if cause or at is None:
                raise PerfkitError(f"A stage cannot begin at {name!r}: {cause}. {self.valid_cuts()}")
            starts.append(at)
        return tuple(self.positions[at].call[0] for at in starts)

    def check_room_for(self, stages: int) -> None:
        if len(self.cuts) < stages - 1:
            reasons = [f"before {p.call[0]!r}, {p.why_no_cut}" for p in self.positions[1:] if p.why_no_cut]
            why = f" There can be none {reasons[0]}." if reasons else ""
            raise PerfkitError(
                f"{stages} stages need {stages - 1} cuts, and {self.model} has {len(self.cuts)}.{why} "
                f"{self.valid_cuts()} Use fewer ranks, or name modules inside its blocks with split=."
            )

    def spans(self, split: Split) -> list[range]:
        """The positions of each stage."""
        edges = [0, *(self.cuts[name] for name in split), len(self.positions)]
        return [range(start, end) for start, end in pairwise(edges)]

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        """The positions that need each weight. One that the step did not read is put beside a related one."""
        readers: dict[str, list[int]] = defaultdict(list)
        for at, position in enumerate(self.positions):
            for name in position.reads:
                readers[name].append(at)
        unread = [name for name in self.weights if name not in readers]
        spare = sum(self.weights[name].nbytes for name in unread if self.weights[name].trainable)
        is_small = spare <= max(_SPARE_BYTES, _SPARE_SHARE * sum(w.nbytes for w in self.weights.values()))
        # An averaged copy of a model is updated from it, weight by weight.
        twins = {
            (name.split(".", depth)[-1], self.weights[name].shape): name
            for depth in (2, 1, 0)
            for name in reversed(self.weights)
            if name in readers
        }
        previous = [0]
        for name, weight in self.weights.items():
            if name not in readers:
                keys = [(name.split(".", depth)[-1], weight.shape) for depth in (1, 2)]
                twin = next((twins[key] for key in keys if key in twins and "." in key[0]), None)
                if twin is not None:
                    readers[name] = readers[twin]
                elif weight.trainable and is_small:
                    readers[name] = list(range(len(self.positions)))
                else:
                    readers[name] = previous[-1:]
            else:
                previous = readers[name]
        return dict(readers)

    def layout(self, split: Split, ranks: int) -> StageLayout:
        starts = [self.cuts[name] for name in split]
        stage_at = [bisect_right(starts, at) for at in range(len(self.positions))]
        stages = {position.call: stage for position, stage in zip(self.positions, stage_at, strict=True)}
        homes = {
            unit: max((stage_at[self.readers[name][0]] for name in names), default=0)
            for unit, names in self.unit_weights.items()
        }
        holders = {
            name: tuple(dict.fromkeys(stage_at[at] % ranks for at in self.readers[name]))
            for name in self.weights
        }
        return StageLayout(stages, homes | {call[0]: stage for call, stage in stages.items()}, holders)
