"""The step time and each rank's memory under a split, and the search for the best splits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from perfkit.formats.device_graph import Channel, Device, DeviceGraph, Link
from perfkit.formats.run_config import SimulatorOptions
from perfkit.pipeline.planning.call_sequence import CallSequence, Split
from perfkit.pipeline.planning.schedules import BACKWARD, FORWARD, INPUTS, WEIGHTS, Action
from perfkit.simulator import layer_graph
from perfkit.simulator.layer_graph import Layer, LayerGraph
from perfkit.simulator.recompute_estimates import GreedyEstimate
from perfkit.simulator.schedule import Job, Schedule
from perfkit.simulator.simulator import Simulator

_MOST_TRIED_IN_FULL = 300
_REACH = 3  # how far the local search moves a cut at a time


class Prediction(NamedTuple):
    """The predicted time and memory of one split."""

    ms: float
    peak_bytes: list[int]  # by rank
    stage_ms: list[float]  # compute, over all micro-batches
    pipeline_ms: float  # without the optimizer's step


@dataclass(frozen=True)
class RankResources:
    """What the ranks have and how fast they are. The lists go by rank."""

    capacity_bytes: list[int]
    update_ms_per_byte: list[float]  # of the optimizer's step
    link: Channel
    state_share: float  # optimizer state for each trainable byte
    workspace_share: float  # what its step borrows for each, or 0 if it goes weight by weight
    gradient_copies: int = 1  # Under accumulation, a batch's own stay apart until it has proved exact.


@dataclass(frozen=True)
class PipelineCosts:
    """A *stretch* runs from one valid cut to the next. `factors` multiply times, by rank and stretch."""

    calls: CallSequence
    times_ms: np.ndarray  # direction x rank x position
    orders: list[list[Action]]
    machine: RankResources
    activation_share: float | None = None  # what ActivationCheckpointing keeps at most; None without it
    overhead_ms: float = 0.0  # of each stage for each micro-batch: the step's own Python

    @property
    def cuts(self) -> list[str]:
        return list(self.calls.cuts)

    @property
    def ranks(self) -> int:
        return len(self.orders)

    @cached_property
    def stages(self) -> int:
        return 1 + max(action.stage for order in self.orders for action in order)

    @cached_property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for action in self.orders[0])

    @property
    def capacity_bytes(self) -> list[int]:
        return self.machine.capacity_bytes

    @cached_property
    def forward_ms(self) -> np.ndarray:
        return np.add.reduceat(self.times_ms[0], [0, *self.calls.cuts.values()], axis=1)

    @cached_property
    def backward_ms(self) -> np.ndarray:
        return np.add.reduceat(self.times_ms[1], [0, *self.calls.cuts.values()], axis=1)

    def stretches(self, split: Sequence[str]) -> list[range]:
        cuts = self.cuts
        edges = [0, *(cuts.index(name) + 1 for name in split), len(cuts) + 1]
        return [range(start, end) for start, end in pairwise(edges)]

    def predict(self, split: Sequence[str], factors: ArrayLike | None = None) -> Prediction:
        split = tuple(split)
        scale = np.broadcast_to(1.0 if factors is None else factors, self.forward_ms.shape)
        peaks, recompute_ms, closing_ms = self._memory(split)
        forward, backward = [], []
        for stage, stretches in enumerate(self.stretches(split)):
            own = stage % self.ranks, slice(stretches.start, stretches.stop)
            forward.append(float(self.forward_ms[own] @ scale[own]) + self.overhead_ms)
            backward.append(
                float(self.backward_ms[own] @ scale[own] + recompute_ms[stage] * scale[own].mean())
            )
        makespan = self._makespan(split, forward, backward)
        stage_ms = [(there + back) * self.microbatches for there, back in zip(forward, backward, strict=True)]
        return Prediction(makespan + closing_ms, peaks, stage_ms, makespan)

    def _makespan(self, split: Split, forward: list[float], backward: list[float]) -> float:
        """A layer for each stage, and a second whose forward stands for zero-bubble's work on weights."""
        count = self.stages
        beginnings = [self.calls.positions[self.calls.cuts[name]] for name in split]
        crossing = [(position.crossing_bytes, position.gradient_bytes) for position in beginnings] + [(0, 0)]
        layers = [Layer(str(s), str(s), (s - 1,) if s else (), *crossing[s]) for s in range(count)]
        children = [[s + 1] if s + 1 < count else [] for s in range(count)]
        times = np.array([forward, backward])
        if any(action.kind == WEIGHTS for action in self.orders[0]):
            layers += [Layer(f"{s} weights", str(s), (), 0, 0) for s in range(count)]
            children += [[] for _ in range(count)]
            for_weights = times[1] * [1, *[0.5] * (count - 1)]  # The first stage has no inputs to serve.
            times = np.block([[times[0], for_weights], [times[1] - for_weights, np.zeros(count)]])
        graph = LayerGraph(self.calls.model, layers, children, np.repeat(times[..., None], self.ranks, 2))
        simulator = Simulator(graph, self._hardware, SimulatorOptions(), schedule=self._schedule, threads=1)
        return float(simulator(np.arange(count)[None] % self.ranks).ms[0])

    @cached_property
    def _schedule(self) -> Schedule:
        def job(action: Action) -> Job:
            direction = layer_graph.BACKWARD if action.kind in (BACKWARD, INPUTS) else layer_graph.FORWARD
            return Job(action.microbatch, direction, action.stage + self.stages * (action.kind == WEIGHTS))

        waits = [pair for order in self.orders for pair in pairwise(map(job, order))]
        return Schedule(self.microbatches, None, waits)

    @cached_property
    def _hardware(self) -> DeviceGraph:
        pairs = list(permutations(range(self.ranks), 2))
        devices = [
            Device(
                peak_gflops=1,
                memory=0,
                mem_bandwidth=1,
                neighbours=[Link(device=b, comm_channel=at) for at, (a, b) in enumerate(pairs) if a == rank],
            )
            for rank in range(self.ranks)
        ]
        return DeviceGraph(devices=devices, comm_channels=[self.machine.link] * len(pairs))

    def _memory(self, split: Split) -> tuple[list[int], list[float], float]:
        """Each rank's peak, each stage's recompute time, and the time that follows the schedule."""
        calls, machine = self.calls, self.machine
        holders, spans = calls.layout(split, self.ranks).holders, calls.spans(split)
        positions = [calls.positions[span.start : span.stop] for span in spans]
        saved = [sum(position.saved_bytes for position in own) for own in positions]
        peaks, recompute_ms, closing_ms = [], [0.0] * self.stages, 0.0
        for rank, order in enumerate(self.orders):
            held = {name: w for name, w in calls.weights.items() if w.is_buffer or rank in holders[name]}
            trained = [weight.nbytes for weight in held.values() if weight.trainable]
            static = sum(weight.nbytes for weight in held.values()) + sum(trained) * (
                machine.gradient_copies + machine.state_share
            )
            updating = sum(trained) * machine.workspace_share or max(trained, default=0) * machine.state_share
            mine = range(rank, self.stages, self.ranks)
            workspace = max(position.workspace_bytes for stage in mine for position in positions[stage])
            workspace += calls.tail_bytes * (rank == self.ranks - 1)
            kept = list(saved)
            if self.activation_share is not None:
                room = machine.capacity_bytes[rank] - static - workspace
                share = max(0.0, min(self.activation_share, room / max(_most_held(order, saved), 1)))
                for stage in mine:
                    drops = [drop for position in positions[stage] for drop in position.drops]
                    kept[stage], recompute_ms[stage] = GreedyEstimate(saved[stage], drops).at_share(share)
            working = max(_most_held(order, kept) + workspace, updating)
            peaks.append(round(static + working))
            tied = sum(w.nbytes for name, w in held.items() if w.trainable and len(holders[name]) > 1)
            summing_ms = 2 * tied * 8 / 2**30 / machine.link.bandwidth * 1000
            closing_ms = max(closing_ms, summing_ms + sum(trained) * machine.update_ms_per_byte[rank])
        return peaks, recompute_ms, closing_ms

    def score(
        self, split: Split, factors: ArrayLike | None = None, margin: float = 1.0
    ) -> tuple[float, float]:
        """Returns how many bytes too many the split needs, and its step time."""
        prediction = self.predict(split, factors)
        over = np.subtract(prediction.peak_bytes, np.multiply(self.capacity_bytes, margin))
        return float(over.clip(0).sum()), prediction.ms

    def best_splits(self, count: int, factors: ArrayLike | None = None, margin: float = 1.0) -> list[Split]:
        """Fastest first, of those whose peaks are within `margin` of each rank's capacity."""
        ranked = self.ranked(factors, margin)
        return [split for overflow, _, split in ranked if not overflow][:count]

    def ranked(
        self, factors: ArrayLike | None = None, margin: float = 1.0
    ) -> list[tuple[float, float, Split]]:
        """Returns `(overflow_bytes, step_ms, split)` for each split tried, sorted by overflow, then time."""
        cuts, wanted = self.cuts, self.stages - 1
        scores: dict[tuple[int, ...], tuple[float, float, Split]] = {}

        def score(indices: tuple[int, ...]) -> tuple[float, float, Split]:
            if indices not in scores:
                split = tuple(cuts[index] for index in indices)
                scores[indices] = *self.score(split, factors, margin), split
            return scores[indices]

        if math.comb(len(cuts), wanted) <= _MOST_TRIED_IN_FULL:
            return sorted(map(score, combinations(range(len(cuts)), wanted)))
        best, previous = self._balanced(factors), None
        while best != previous:
            best, previous = min([best, *_neighbours(best, len(cuts))], key=score), best
        return sorted(scores.values())

    def _balanced(self, factors: ArrayLike | None) -> tuple[int, ...]:
        """The cuts that make the slowest stage fastest, by dynamic programming."""
        times = (self.forward_ms + self.backward_ms) * (1.0 if factors is None else np.asarray(factors))
        sums = np.pad(times.cumsum(axis=1), ((0, 0), (1, 0)))
        slowest, starts = np.where(np.arange(sums.shape[1]) > 0, sums[0], np.inf), []
        is_empty = np.tri(sums.shape[1], dtype=bool)
        for stage in range(1, self.stages):
            own = sums[stage % self.ranks]
            table = np.where(is_empty, np.inf, np.maximum(slowest[:, None], own - own[:, None]))
            slowest = table.min(axis=0)
            starts.append(table.argmin(axis=0))
        edges = [sums.shape[1] - 1]
        for start in reversed(starts):
            edges.append(int(start[edges[-1]]))
        return tuple(edge - 1 for edge in reversed(edges[1:]))


def _neighbours(indices: tuple[int, ...], count: int) -> Iterator[tuple[int, ...]]:
    """One cut moved, or a run of them by one, which hands work to a stage that is not the next."""
    for first in range(len(indices)):
        for last in range(first, len(indices)):
            for shift in range(-_REACH, _REACH + 1) if first == last else (-1, 1):
                moved = tuple(index + shift * (first <= at <= last) for at, index in enumerate(indices))
                if all(a < b for a, b in pairwise((-1, *moved, count))):
                    yield moved


def _most_held(order: list[Action], stage_bytes: Sequence[float]) -> float:
    most = held = 0.0
    for action in order:
        held += stage_bytes[action.stage] * ((action.kind == FORWARD) - (action.kind in (BACKWARD, WEIGHTS)))
        most = max(most, held)
    return most
