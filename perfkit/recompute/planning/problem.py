"""A `StepGraph` as the flat arrays that the compiled simulator and search read."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perfkit.formats.checkpoint_plan import Drops
from perfkit.formats.graph import StepGraph
from perfkit.recompute.unwatched import FEWEST_OPS

KEEP, ONCE, ON_DEMAND, OFFLOADED = range(4)
_STATES: dict[Any, int] = {"once": ONCE, "on demand": ON_DEMAND, "offloaded": OFFLOADED}
BORN, READ, RELEASE, FORGET, NOTHING = range(5)
_EVENTS = {"read": READ, "release": RELEASE, "forget": FORGET}
NO_LEVEL = -(2**61)
Limits = Sequence[int] | int  # activation bytes, for each device or for all

HOST_MS_PER_REPLAY = 0.05  # Python's share of recording and replaying one op
HOST_MS_PER_WATCHED_OP = 0.01  # what the dispatch mode adds to an op and the views around it
_COPIED_BYTES_PER_MS = 5e6
_LINK_BYTES_PER_MS = 1e6
_FLOPS_PER_MS = 1e8
_NEIGHBOURS = 12
_NEGLIGIBLE = 256  # Saved values this many times smaller than the largest live as they do in plain training.
# Columns of `StepArrays.values` and `StepArrays.costs`.
NBYTES, DEVICE, PREVIOUS, TARGET, WORKSPACE, RESIDUE, FIRST_INPUT, END_INPUT, SAVES, MODULE = range(10)
REPLAY_MS, PREPARE_MS, COPY_MS, LINK_MS = range(4)  # The last is for one copy to the host or back.


class HostLink(NamedTuple):
    """The way from some devices to host memory, where their values can wait."""

    devices: frozenset[str]
    bytes_per_ms: float
    room_bytes: int


class Levels(NamedTuple):
    """The memory that is no value's, as in `MemoryEvent`: a row for each moment, a column for each device."""

    start: np.ndarray
    peak: np.ndarray
    fixed: np.ndarray

    @classmethod
    def of(cls, graph: StepGraph) -> Levels:
        shape = len(graph.moments), 3, len(graph.devices)
        rows = [(moment.start_bytes, moment.peak_bytes, moment.fixed_bytes) for moment in graph.moments]
        return cls(*np.array(rows, dtype=np.int64).reshape(shape).swapaxes(0, 1))

    def plus(self, fixed: np.ndarray, growing: np.ndarray | int = 0) -> Levels:
        """Adds memory at each moment, of which only `growing` goes with the batch."""
        peak = np.maximum(self.peak + growing, self.fixed) + fixed
        return Levels(np.minimum(self.start + growing + fixed, peak), peak, self.fixed + fixed)


class StepArrays(NamedTuple):
    """The simulator's input arrays. Levels are bytes above the limit, so a plan fits when none exceeds 0."""

    values: np.ndarray
    inputs: np.ndarray
    costs: np.ndarray
    events: np.ndarray  # kind, value
    start_levels: np.ndarray  # event x device
    peak_levels: np.ndarray
    # For each module that could run unwatched: the next one around it or -1, and what watching it costs.
    outer_modules: np.ndarray
    watching_ms: np.ndarray
    host_bytes: int  # that may be offloaded


class Moves(NamedTuple):
    """What the search needs to propose changes that are likely to help."""

    free: np.ndarray  # values worth deciding on, each as often as it should be drawn
    neighbours: np.ndarray  # value x rank: nearby free values, -1 where there are no more
    twins: np.ndarray  # Values at the same place in repeated blocks stand together here.
    twin_spans: np.ndarray  # value -> its group's start, its own place and the group's end in `twins`
    state_count: int


def made_from_the_batch(graph: StepGraph) -> list[bool]:
    """Marks the values that depend on the batch, unlike those from weights alone, such as their casts."""
    found: list[bool] = []
    for value in graph.values:
        op = None if value.op is None else graph.ops[value.op]
        sources = [found[index] for index in op.inputs if index < len(found)] if op else []
        found.append(op is None or any(sources) or not (sources or op.weights))
    return found


class RecomputeProblem:
    """A traced step, prepared for the search. `scale` models the same step with a larger batch."""

    def __init__(
        self, graph: StepGraph, scale: float = 1.0, link: HostLink | None = None, levels: Levels | None = None
    ) -> None:
        self.graph, self._scale, self.link = graph, scale, link
        self._indices = {value.key: index for index, value in enumerate(graph.values) if value.replay}
        saves = np.array([moment.subject for moment in graph.moments if moment.event == "save"], dtype=int)
        self._saves = np.bincount(saves, minlength=len(graph.values))
        self.saved = self._saves > 0
        self.replayable = np.array([value.replay is not None for value in graph.values], dtype=bool)
        linked = [link is not None and graph.devices[value.device] in link.devices for value in graph.values]
        self.offloadable = self.replayable & np.array(linked, dtype=bool)
        self._decided = self._depends_on_the_plan()
        self._from_batch = made_from_the_batch(graph)
        self._op_modules, self._outer_modules, self._watching_ms = _module_table(graph)
        self._values, self._inputs = self._value_table()
        self._events, moments, ends_moment = self._event_table()
        self._start, self._peak = self._levels(levels or Levels.of(graph), moments, ends_moment)
        self._costs = {timed: self._cost_table(timed) for timed in (True, False)}

    def model(self, limits: Limits = 0, timed: bool = True) -> StepArrays:
        """Returns the simulator's arrays. With `timed=False`, costs come from sizes, and so never vary."""
        start, peak = (levels - np.asarray(limits, dtype=np.int64) for levels in (self._start, self._peak))
        rest = self._outer_modules, self._watching_ms * timed, self.link.room_bytes if self.link else 0
        return StepArrays(self._values, self._inputs, self._costs[timed], self._events, start, peak, *rest)

    def nothing_dropped(self) -> np.ndarray:
        return np.zeros(len(self.saved), dtype=np.int8)

    def opened(self, states: np.ndarray) -> np.ndarray:
        """Returns the same plan as a starting point, with unsaved values marked as recomputed on demand."""
        return np.where(self.replayable & ~self.saved & (states == KEEP), ON_DEMAND, states).astype(np.int8)

    def states_of(self, drops: Drops) -> np.ndarray:
        states = self.nothing_dropped()
        for key, how in drops.items():
            if key in self._indices:
                states[self._indices[key]] = _STATES[how]
        return np.where((states == OFFLOADED) & ~self.offloadable, KEEP, states).astype(np.int8)

    def drops_of(self, states: np.ndarray) -> Drops:
        names = {state: how for how, state in _STATES.items()}
        return {self.graph.values[index].key: names[states[index]] for index in np.flatnonzero(states)}

    def offloaded_bytes(self, states: np.ndarray) -> int:
        return int(self._values[states == OFFLOADED, NBYTES].sum())

    def offload_ms(self, states: np.ndarray) -> float:
        return 2 * float(self._costs[True][states == OFFLOADED, LINK_MS].sum())

    def _is_activation(self, index: int | None) -> bool:
        return index is not None and self._decided[index]

    def _depends_on_the_plan(self) -> np.ndarray:
        """Marks the values whose lifetime a plan can change.

        The others' bytes are added to the levels once, which halves the events that each trial simulates.
        """
        values = self.graph.values
        small = max((value.nbytes for value in values), default=0) / _NEGLIGIBLE
        decided = self.replayable.copy()
        for index, value in enumerate(values):
            for source in value.replay.inputs if value.replay else ():
                decided[source] |= values[source].nbytes > small or not self.saved[source]
            if value.overwrites is not None:
                decided[[index, value.overwrites]] = True
        return decided & np.array([value.op is not None for value in values], dtype=bool)

    def _undecided_levels(self) -> np.ndarray:
        values, moments = self.graph.values, self.graph.moments
        born = {moment.subject: at for at, moment in enumerate(moments) if moment.event == "op"}
        holders, freed = [1] * len(values), [len(moments)] * len(values)
        for at, moment in enumerate(moments):
            if change := {"save": 1, "release": -1, "forget": -1}.get(moment.event):
                holders[moment.subject] += change
                freed[moment.subject] = len(moments) if holders[moment.subject] else at
        changes = np.zeros((len(moments) + 1, len(self.graph.devices)), dtype=np.int64)
        for index, value in enumerate(values):
            if value.op in born and not self._decided[index]:
                changes[born[value.op], value.device] += self._values[index, NBYTES]
                changes[freed[index], value.device] -= self._values[index, NBYTES]
        return np.cumsum(changes, axis=0)[:-1]

    def _value_table(self) -> tuple[np.ndarray, np.ndarray]:
        table = np.zeros((len(self.graph.values), 10), dtype=np.int64)
        inputs: list[int] = []
        for index, value in enumerate(self.graph.values):
            replay = value.replay
            first = len(inputs)
            inputs += [i for i in replay.inputs if self._is_activation(i)] if replay else []
            target = replay.overwrites if replay else None
            scale = self._scale if self._from_batch[index] else 1
            row: Any = (
                value.nbytes * scale if value.op is not None else 0,
                value.device,
                value.overwrites if self._is_activation(value.overwrites) else -1,
                target if self._is_activation(target) else -1,
                replay.workspace_bytes * scale if replay else 0,
                replay.residue_bytes * scale if replay else 0,
                first,
                len(inputs),
                self._saves[index],  # They count from its birth, since the user holds it until the last.
                -1 if value.op is None else self._op_modules[value.op],
            )
            table[index] = row
        return table, np.array(inputs, dtype=np.int64)

    def _event_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        outputs: dict[int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(self.graph.values):
            if self._decided[index]:
                outputs[value.op].append(index)
        rows = []
        for at, moment in enumerate(self.graph.moments):
            if moment.event == "op":  # Later outputs first: a shortcut to the first may read them.
                made = outputs[moment.subject]
                rows += [(BORN, value, at, value == made[0]) for value in reversed(made)]
            elif (
                moment.event in _EVENTS
                and (self.replayable if moment.event == "read" else self._decided)[moment.subject]
            ):
                rows.append((_EVENTS[moment.event], moment.subject, at, True))
            if not rows:
                rows.append((NOTHING, 0, at, True))
        table = np.array(rows, dtype=np.int64).reshape(-1, 4)
        return np.ascontiguousarray(table[:, :2]), table[:, 2], table[:, 3].astype(bool)

    def _levels(
        self, levels: Levels, moments: np.ndarray, ends_moment: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        start, peak, fixed = levels
        undecided = self._undecided_levels()
        start = np.round(start * self._scale).astype(np.int64) + undecided
        peak = np.round((peak - fixed) * self._scale).astype(np.int64) + fixed + undecided
        # A moment without an event of its own counts towards the event before it.
        event_peaks = peak[moments]
        owners = np.searchsorted(moments, np.arange(len(peak)), side="right") - 1
        np.maximum.at(event_peaks, owners, peak)
        event_peaks[~ends_moment] = NO_LEVEL
        return np.minimum(start, peak)[moments], event_peaks

    def _cost_table(self, timed: bool) -> np.ndarray:
        costs = np.zeros((len(self.graph.values), 4))
        for index, value in enumerate(self.graph.values):
            costs[index, COPY_MS] = value.nbytes / _COPIED_BYTES_PER_MS
            if value.replay is not None and value.op is not None:
                replay_ms, prepare_ms = value.replay.ms, value.replay.prepare_ms
                if not timed:
                    flops = 0 if value.replay.shortcut else self.graph.ops[value.op].flops
                    replay_ms, prepare_ms = costs[index, COPY_MS] + flops / _FLOPS_PER_MS, 0.0
                costs[index, REPLAY_MS], costs[index, PREPARE_MS] = replay_ms + HOST_MS_PER_REPLAY, prepare_ms
        speed = self.link.bytes_per_ms if self.link and timed else _LINK_BYTES_PER_MS
        one_way = np.array([value.nbytes for value in self.graph.values]) / speed + HOST_MS_PER_REPLAY / 2
        costs[:, LINK_MS] = np.where(self.offloadable, one_way, np.inf)
        return costs

    @cached_property
    def moves(self) -> Moves:
        return self.moves_among(range(len(self.saved)))

    def moves_among(self, indices: range) -> Moves:
        values = self.graph.values
        count = len(values)
        links: list[list[int]] = [[] for _ in range(count)]
        needed = np.zeros(count, dtype=bool)
        needed[indices] = (self.saved & self.replayable)[indices]
        inputs, spans = self._inputs.tolist(), self._values[:, FIRST_INPUT : END_INPUT + 1].tolist()
        for index in reversed(indices):
            for source in inputs[slice(*spans[index])] if needed[index] else ():
                if self.replayable[source] and source in indices:
                    needed[source] = True
                    links[index].append(source)
                    links[source].append(index)
        free = np.flatnonzero(needed)
        neighbours = np.full((count, _NEIGHBOURS), -1, dtype=np.int64)
        for index in free.tolist():
            near = _nearest(index, links)
            neighbours[index, : len(near)] = near
        groups: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index in free.tolist():
            place, _, occurrence = values[index].key.rpartition(":")
            groups[_without_block_numbers(place) + occurrence, values[index].nbytes].append(index)
        # Large and saved values decide most, so they are drawn more often.
        sizes = np.sqrt(self._values[free, NBYTES] * np.where(self.saved[free], 1.0, 0.1))
        draws = np.ceil(8 * sizes / max(sizes.max(initial=0), 1)).astype(np.int64).clip(1)
        state_count = OFFLOADED + int(self.offloadable.any())
        return Moves(np.repeat(free, draws), neighbours, *_spans(groups.values(), count), state_count)


def _module_table(graph: StepGraph) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Returns the innermost module around each op that could run unwatched, and `StepArrays`' two tables."""
    own, sizes = Counter(op.module for op in graph.ops), Counter({"": FEWEST_OPS})
    for path, count in own.items():
        while path:
            sizes[path] += count
            path = path.rpartition(".")[0]
    numbers = {path: at for at, path in enumerate(p for p, size in sizes.items() if size >= FEWEST_OPS)}

    def innermost(path: str) -> int:
        return numbers[path] if path in numbers else innermost(path.rpartition(".")[0])

    modules = [innermost(op.module) for op in graph.ops]
    outer = [innermost(path.rpartition(".")[0]) if path else -1 for path in numbers]
    counts = np.bincount(np.array(modules, dtype=np.int64), minlength=len(numbers))
    return modules, np.array(outer, dtype=np.int64), HOST_MS_PER_WATCHED_OP * counts


def _without_block_numbers(module: str) -> str:
    """Drops block numbers, so that `layer2.3.conv1` matches `layer2.5.conv1`, but not `layer2.3.conv2`."""
    parent, _, last = module.rpartition(".")
    return re.sub(r"\d+", "", parent) + "." + (last if parent else re.sub(r"\d+", "", last))


def _nearest(start: int, links: Sequence[list[int]]) -> list[int]:
    found = {start: None}
    frontier = [start]
    while frontier and len(found) <= _NEIGHBOURS:
        frontier = [near for at in frontier for near in links[at][:_NEIGHBOURS] if near not in found]
        found.update(dict.fromkeys(frontier))
    return list(found)[1 : _NEIGHBOURS + 1]


def _spans(groups: Iterable[list[int]], count: int) -> tuple[np.ndarray, np.ndarray]:
    twins: list[int] = []
    spans = np.zeros((count, 3), dtype=np.int64)
    for group in groups:
        for place, index in enumerate(group):
            spans[index] = len(twins), len(twins) + place, len(twins) + len(group)
        twins += group
    return np.array(twins, dtype=np.int64), spans
