"""Chooses what to keep: the fastest plan under a limit, the least plan, and the curve between them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import Drops
from perfkit.formats.graph import StepGraph
from perfkit.recompute.planning import kernels
from perfkit.recompute.planning.problem import (
    KEEP,
    LINK_MS,
    NBYTES,
    NO_LEVEL,
    OFFLOADED,
    REPLAY_MS,
    HostLink,
    Levels,
    Limits,
    Moves,
    RecomputeProblem,
    StepArrays,
)
from perfkit.recompute.planning.repeats import BlockSample
from perfkit.recompute.planning.segments import segment_plans

CURVE_POINTS = 8
# The search's length counts trials, never seconds, so that a seed fixes its result.
_TRIALS_AT_1000_EVENTS, _DECAY = (
    140_000,
    1.17,
)  # A larger graph gets fewer events in all, as it has more twins.
_FEWEST_TRIALS, _TRIALS_PER_VALUE = 2500, 2500
_SAMPLE_SHARE = 0.25  # of a search, where a few repeated blocks are planned first
_CURVE_SHARE, _SOLVE_SHARE, _LOWEST_SHARE = 0.16, 0.6, 0.12  # of the search, at an effort of 1
_LOWEST_ROUNDS = 4
_EFFORT_VARIABLE = "PERFKIT_PLANNER_EFFORT"
_FIRST_HEAT, _COOLING = 0.25, 100  # in units of the time that an average value is worth
_MOST_FORWARD_PASSES = 3.0  # No plan replays more than this, however little memory it would need.


@dataclass(frozen=True, eq=False)
class Solution:
    """A recompute plan: what happens to each value, with the time that it adds and its activation peak."""

    states: np.ndarray
    ms: float
    activation_bytes: int


class Planner:
    """Searches a traced step for recompute plans, by simulated annealing.

    Args:
        graph: The traced step.
        seed: Fixes the search's result.
        scale: Plans for a batch this many times as large as the traced one.
        effort: Multiplies the length of the search for a fast plan. It never decides whether a plan fits.
            The default is `$PERFKIT_PLANNER_EFFORT`, or 1.
        link: With one, a value can also be offloaded.
        levels: These take the place of the graph's own.
    """

    def __init__(
        self,
        graph: StepGraph,
        seed: int = 0,
        scale: float = 1.0,
        effort: float | None = None,
        link: HostLink | None = None,
        levels: Levels | None = None,
    ) -> None:
        self.graph = graph
        self.problem = RecomputeProblem(graph, scale, link, levels)
        self._seed = seed
        self._effort = _default_effort() if effort is None else effort
        self._model = model = self.problem.model()
        count, events = len(graph.values), len(model.events)
        self._scratch = (
            np.zeros((count, kernels.SCRATCH_COLUMNS), dtype=np.int32),
            np.zeros(
                (4, count + len(model.inputs) + len(graph.devices) + len(model.outer_modules)), dtype=np.int64
            ),
            np.zeros(events, dtype=np.int64),
            np.zeros((4 * count + 4, 2), dtype=np.int64),
        )
        self.plain = self.solution(self.problem.nothing_dropped())

    def solution(self, states: np.ndarray) -> Solution:
        ms, peak = self._simulate(self._model, states)
        return Solution(states, ms, max(peak, 0))

    def excess(self, solution: Solution, limits: Limits) -> int:
        """Returns the most bytes by which the plan exceeds a limit: 0 or less if it fits."""
        return self._simulate(self.problem.model(limits), solution.states)[1]

    def kept_bytes(self, solution: Solution) -> int:
        """Returns what a step holds from the end of its forward until its backward."""
        graph, states = self.graph, solution.states
        pending = [each.subject for each in graph.moments if each.event == "save"]
        sizes: dict[int, int] = {}
        while pending:
            if (index := pending.pop()) not in sizes and states[index] != OFFLOADED:
                value = graph.values[index]
                replay = None if states[index] == KEEP else value.replay
                sizes[index] = value.nbytes if replay is None else replay.residue_bytes
                pending += [] if replay is None else replay.inputs
        return sum(sizes.values())

    def device_peaks(self, solution: Solution) -> dict[str, int]:
        devices = self.graph.devices
        alone = ([0 if other == device else 2**58 for other in devices] for device in devices)
        return {
            device: max(self.excess(solution, limits), 0)
            for device, limits in zip(devices, alone, strict=True)
        }

    def profile(self, solution: Solution) -> np.ndarray:
        """Returns the activation bytes at each event of the step."""
        self._simulate(self._model, solution.states)
        trace = self._scratch[2]
        return trace[trace > NO_LEVEL // 2].clip(0)

    def following(self, drops: Drops) -> Solution:
        """Returns the time and peak, on this trace, of a plan that was made for another."""
        return self.solution(self.problem.states_of(drops))

    @cached_property
    def least(self) -> Solution:
        return self.lowest(0)

    def lowest(self, limits: Limits) -> Solution:
        """Returns the plan that needs the least memory. It ignores measured times, so every run agrees."""
        model = self.problem.model(limits, timed=False)
        best = min(self._starts(), key=lambda states: self._rank_by_level(model, states))
        for _ in range(_LOWEST_ROUNDS):
            level = self._simulate(model, best)[1]
            # A limit just out of reach turns the search for the lowest plan into one for a plan that fits.
            target = self.problem.model(
                np.add(limits, level - self._peak_of(best) // 8).tolist(), timed=False
            )
            start, best = best, self._anneal(target, best, _LOWEST_SHARE / _LOWEST_ROUNDS, heat=1.0)
            if np.array_equal(start, best):  # The next round would be the same.
                break
        return self._tidy(best, model)

    @cached_property
    def curve(self) -> list[Solution]:
        """From plain training down to the least plan: less memory and more time at each point."""
        points = [self.plain, self.least]
        low, high = self.least.activation_bytes, self.plain.activation_bytes
        for limit in np.geomspace(high, max(low, 1), CURVE_POINTS + 1)[1:-1] if 0 < low < high else ():
            points.append(self._fastest(int(limit), points, self._effort * _CURVE_SHARE / CURVE_POINTS))
        return _frontier(points)

    def solve(self, limits: Limits) -> Solution:
        """Returns the fastest plan that fits, or the one with the least memory if none does."""
        if self.excess(self.plain, limits) <= 0:
            return self.plain
        known = list(self.curve)
        if all(self.excess(solution, limits) > 0 for solution in known):
            known.append(self.lowest(limits) if np.ptp(limits) else self.least)
            if self.excess(known[-1], limits) > 0:
                return known[-1]
        found = self._fastest(limits, known, self._effort * _SOLVE_SHARE)
        self.curve = _frontier([*self.curve, found])
        return found

    def _fastest(self, limits: Limits, known: Sequence[Solution], share: float) -> Solution:
        model = self.problem.model(limits)
        starts = [self.problem.opened(solution.states) for solution in known] + self._starts()
        if (sample := self._sample) is not None:
            part = sample.model(self._simulate(model, self.plain.states)[1])
            states = self._anneal(part, self._starts()[0], share * _SAMPLE_SHARE, 1.0, sample.moves)
            starts.append(sample.spread(states))
            share *= 1 - _SAMPLE_SHARE
        price = self._first_price(model)

        def penalised(states: np.ndarray) -> float:
            ms, level = self._simulate(model, states)
            return ms + 3 * price * max(level, 0)

        def rank(states: np.ndarray) -> tuple[int, float]:
            ms, level = self._simulate(model, states)
            return max(level, 0), ms

        start = min(starts, key=penalised)
        # Three short searches end in a poor local optimum less often than one long one.
        found = [self._anneal(model, start, share * 0.25, 1.0, run=run) for run in range(3)]
        best = min([*found, *(solution.states for solution in known), *starts], key=rank)
        return self._tidy(self._anneal(model, best, share * 0.25, heat=0.2), model)

    def _starts(self) -> list[np.ndarray]:
        return [self.problem.opened(self.plain.states), *self._segment_plans, *self._offloading_plans]

    @cached_property
    def _offloading_plans(self) -> list[np.ndarray]:
        """Each offloads what another plan keeps, from the start of forward until the host is full."""
        problem, plans = self.problem, []
        for states in [problem.opened(self.plain.states), *self._segment_plans] if problem.link else []:
            is_sent = problem.offloadable & (states == KEEP)
            is_sent &= np.cumsum(self._model.values[:, NBYTES] * is_sent) <= self._model.host_bytes
            plans.append(np.where(is_sent, OFFLOADED, states).astype(np.int8))
        return plans

    @cached_property
    def _sample(self) -> BlockSample | None:
        return BlockSample.of(self.problem)

    @cached_property
    def _segment_plans(self) -> list[np.ndarray]:
        return segment_plans(self.problem)

    def _rank_by_level(self, model: StepArrays, states: np.ndarray) -> tuple[bool, int]:
        ms, level = self._simulate(model, states)
        return ms > _most_ms(model), level

    def _peak_of(self, states: np.ndarray) -> int:
        return max(self._simulate(self._model, states)[1], 0)

    def _first_price(self, model: StepArrays) -> float:
        return float(model.costs[:, REPLAY_MS].sum() + 1e-9) / max(self.plain.activation_bytes, 1)

    def _anneal(
        self,
        model: StepArrays,
        start: np.ndarray,
        share: float,
        heat: float,
        moves: Moves | None = None,
        run: int = 0,
    ) -> np.ndarray:
        moves = moves or self.problem.moves
        free = moves.free
        if not len(free):
            return start
        price = self._first_price(model)
        hot = _FIRST_HEAT * heat * price * float(model.values[free, NBYTES].mean()) + 1e-12
        settings = hot, hot / _COOLING, price, 100 * price, _most_ms(model)
        best = start.copy()
        random = np.array([self._seed + 1000 * run], dtype=np.int64)
        affordable = max(
            _TRIALS_AT_1000_EVENTS * (1000 / max(len(model.events), 1)) ** _DECAY, _FEWEST_TRIALS
        )
        trials = int(min(affordable, _TRIALS_PER_VALUE * len(np.unique(free))) * share) + 1
        self._scratch[0][:] = 0  # for the values that this model never makes
        kernels.anneal(model, moves, start.copy(), best, self._scratch, trials, settings, random)
        return best

    def _tidy(self, states: np.ndarray, model: StepArrays) -> Solution:
        """Keeps the values that are never replayed, since dropping them would only cost host time."""
        level = self._simulate(model, states)[1]
        replayed = self._scratch[0][:, kernels.REPLAYS] > 0
        for dropped in (replayed, replayed | self.problem.saved):
            tidier = np.where(dropped, states, 0).astype(np.int8)
            if self._simulate(model, tidier)[1] <= level:
                return self.solution(tidier)
        return self.solution(states)

    def _simulate(self, model: StepArrays, states: np.ndarray) -> tuple[float, int]:
        ms, level, _ = kernels.simulate(model, states, *self._scratch[:3], kernels.TO_THE_END)
        return ms, level


def _default_effort() -> float:
    text = os.environ.get(_EFFORT_VARIABLE, "").strip() or "1"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise PerfkitError(f"{_EFFORT_VARIABLE} is {text!r}. Set it to a number above 0, or unset it.")


def _most_ms(model: StepArrays) -> float:
    one_way = model.costs[:, LINK_MS]
    return float(
        _MOST_FORWARD_PASSES * model.costs[:, REPLAY_MS].sum() + 2 * one_way[one_way < math.inf].sum()
    )


def _frontier(points: list[Solution]) -> list[Solution]:
    kept: list[Solution] = []
    for point in sorted(points, key=lambda point: (point.ms, point.activation_bytes)):
        if not kept or point.activation_bytes < kept[-1].activation_bytes:
            kept.append(point)
    return kept
