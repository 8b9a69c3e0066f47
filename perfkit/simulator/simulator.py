"""Scores placements of a layer graph on a device graph: time, peak memory and overflow."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import GB, DeviceGraph
from perfkit.formats.run_config import SimulatorOptions
from perfkit.simulator import event_loop as loop
from perfkit.simulator.layer_graph import BACKWARD, FORWARD, LayerGraph
from perfkit.simulator.recompute_estimates import FlatEstimate
from perfkit.simulator.schedule import Job, Schedule

MISSING_LINK_MS = 1e18  # For each one, so that a search can find its way to none.
_MOST_JOBS = 2**25
_JOBS_PER_THREAD = 10_000  # With fewer, waking another thread costs more than it saves.
_NO_TRACE = np.zeros((0, 4))


class Scores(NamedTuple):
    """The predicted time and memory overflow of several placements, with an entry for each."""

    ms: np.ndarray
    overflow_bytes: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """Exprimo's score: the milliseconds, plus 1 for each byte of overflow."""
        return self.ms + self.overflow_bytes


class Span(NamedTuple):
    """One simulated job: a layer running on `device`, or its result moving from `device` to `target`."""

    layer: str
    direction: int
    batch: int
    device: int
    start_ms: float
    end_ms: float
    channel: int | None = None
    target: int | None = None


@dataclass(frozen=True)
class Simulation:
    """The result of simulating one placement: its time, each device's peak, and every job."""

    makespan_ms: float
    peak_bytes: list[int]
    overflow_bytes: float
    spans: list[Span]

    @property
    def score(self) -> float:
        return self.makespan_ms + self.overflow_bytes


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Returns this process's thread pool. A forked child needs its own, as threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="perfkit-simulator")


class Simulator:
    """Predicts the step time and peak memory of placements.

    A placement is a row of device indices, one for each gene. A gene is a group of layers that move together.
    `genes` maps each `Layer.owner` to its gene, and by default each owner has its own.
    """

    def __init__(
        self,
        graph: LayerGraph,
        hardware: DeviceGraph,
        options: SimulatorOptions,
        *,
        schedule: Schedule | None = None,
        genes: Mapping[str, int] | None = None,
        threads: int = -1,
    ) -> None:
        self.graph, self.hardware = graph, hardware
        self.schedule = schedule or Schedule(options.batches, options.pipeline_batches)
        self.genes = genes or {owner: gene for gene, owner in enumerate(graph.owners())}
        self.capacity = np.array(
            [d.memory * GB * options.device_memory_utilization for d in hardware.devices]
        )
        self._checkpoint_budget = options.checkpoint_budget
        self._gene_count = max(self.genes.values()) + 1
        self._threads = min(threads, available_cores()) if threads > 0 else available_cores()
        self._tasks, self._slots, releases = _task_tables(graph, self.genes)
        self._task_count, self._edge_count = len(self._tasks) - 1, len(self._slots) - len(graph.layers)
        self._shift = (self._task_count + self._edge_count).bit_length()
        if self.schedule.batches << self._shift > _MOST_JOBS:
            raise PerfkitError(
                f"batches={self.schedule.batches} is more than the simulator holds for {len(graph.layers)} "
                f"layers. Give {_MOST_JOBS >> self._shift} at most."
            )
        self.jobs_per_placement = self.schedule.batches * self._task_count
        times = np.ascontiguousarray(graph.times_ms.transpose(1, 2, 0), dtype=float)
        settings = (
            self.schedule.batches,
            self.schedule.in_flight or 0,
            self._shift,
            options.simulator_comm_penalty,
        )
        self._links = _link_table(hardware)
        tables = self._tasks, self._slots, releases, times, self._links
        self._tables = (*tables, *self._wait_tables(), settings)
        self._scratches: list[tuple[np.ndarray, ...]] = []

    def __call__(self, placements: np.ndarray, cutoffs_ms: np.ndarray | None = None) -> Scores:
        """Scores each row. One that is sure to be slower than its cutoff gets only a lower bound."""
        results, peaks = self._run(placements, cutoffs_ms)
        ms = np.where(results[:, 1] > 0, results[:, 1] * MISSING_LINK_MS, results[:, 0])
        return Scores(ms, np.maximum(peaks - self.capacity, 0).sum(axis=1))

    def _run(self, placements: np.ndarray, cutoffs_ms: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns each placement's makespan and number of missing links, and each device's peak."""
        placements = self._checked(placements)
        results, peaks = self._empty_results(len(placements))
        cutoffs = (
            np.full(len(placements), np.inf) if cutoffs_ms is None else np.array(cutoffs_ms, dtype=float)
        )
        shares = max(1, min(self._threads, len(placements) * self.jobs_per_placement // _JOBS_PER_THREAD))
        edges = [len(placements) * share // shares for share in range(shares + 1)]
        work = [
            (
                placements[a:b],
                cutoffs[a:b],
                self._tables,
                self._scratch(share),
                results[a:b],
                peaks[a:b],
                _NO_TRACE,
            )
            for share, (a, b) in enumerate(pairwise(edges))
        ]
        others = [_pool(os.getpid()).submit(loop.simulate, *arguments) for arguments in work[1:]]
        try:
            loop.simulate(*work[0])
        finally:
            for other in others:
                other.result()
        return results, self._within_budget(peaks)

    def _within_budget(self, peaks: np.ndarray) -> np.ndarray:
        """Returns each device's peak under the `ActivationCheckpointing` budget, if there is one."""
        if self._checkpoint_budget == 1:
            return peaks[:, loop.OVERALL]
        plain = FlatEstimate(peaks[:, loop.OVERALL] - peaks[:, loop.RESIDENT])
        kept, _ = plain.at_share(self._checkpoint_budget)
        return np.maximum(peaks[:, loop.UPDATING], peaks[:, loop.RESIDENT] + kept)

    def trace(self, placement: np.ndarray) -> Simulation:
        """Simulates one placement and records all its jobs. Raises if it needs a link that is missing."""
        placements = self._checked(np.asarray(placement)[None])
        where = placements[0, self._tasks["gene"][:-1]].tolist()
        self._check_links(where)
        results, peaks = self._empty_results(1)
        rows = np.empty((self.schedule.batches * (self._task_count + self._edge_count), 4))
        count = loop.simulate(
            placements, np.full(1, np.inf), self._tables, self._scratch(0), results, peaks, rows
        )
        sources = np.repeat(range(self._task_count), np.diff(self._tasks["first_edge"]))
        spans = []
        for resource, job, start, end in rows[:count].tolist():
            batch, task = divmod(int(job), 1 << self._shift)
            route: tuple[Any, ...] = ()
            if (edge := task - self._task_count) >= 0:
                task = int(sources[edge])
                route = int(resource) - len(self.capacity), where[self._slots["target"][edge]]
            direction, layer = divmod(task, len(self.graph.layers))
            spans.append(
                Span(self.graph.layers[layer].name, direction, batch, where[task], start, end, *route)
            )
        peaks = self._within_budget(peaks)
        overflow = float(np.maximum(peaks[0] - self.capacity, 0).sum())
        return Simulation(float(results[0, 0]), peaks[0].tolist(), overflow, spans)

    def _checked(self, placements: np.ndarray) -> np.ndarray:
        """Validates placements, because the compiled loop checks no index."""
        placements = np.ascontiguousarray(placements, dtype=np.int32)
        in_range = placements.view(np.uint32).max(initial=0) < len(self.capacity)
        if placements.shape[1:] != (self._gene_count,) or not in_range:
            raise ValueError(f"A placement is {self._gene_count} devices from 0 to {len(self.capacity) - 1}.")
        return placements

    def _check_links(self, where: list[int]) -> None:
        for child, layer in enumerate(self.graph.layers):
            for parent in layer.parents:
                for a, b in ((where[parent], where[child]), (where[child], where[parent])):
                    if a != b and self._links["channel"][a, b] == loop.NONE:
                        raise PerfkitError(
                            f"the link from device {a} to device {b} is missing, and {layer.name!r} and its "
                            f"parent {self.graph.layers[parent].name!r} need it. Add it to the neighbours of "
                            f"device {a}, or move one of those layers."
                        )

    def _empty_results(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((count, 2)), np.empty((count, 3, len(self.capacity)), dtype=np.int64)

    def _wait_tables(self) -> tuple[np.ndarray, ...]:
        """Returns how many things each job waits for, the schedule's extra waits, and the input layers."""
        layers = len(self.graph.layers)
        roots = np.array([at for at, layer in enumerate(self.graph.layers) if not layer.parents])
        counts = np.bincount(self._slots["target"][: self._edge_count], minlength=self._task_count)
        counts[roots] += 1  # for the batch to enter
        inputs = np.tile(counts.astype(np.uint32), (self.schedule.batches, 1))
        waits = np.array(sorted(self.schedule.waits), dtype=np.int64).reshape(-1, 2, len(Job._fields))
        if ((waits < 0) | (waits >= (self.schedule.batches, 2, layers))).any():
            raise ValueError("The schedule names a job that does not exist.")
        batch, task = waits[..., 0], waits[..., 1] * layers + waits[..., 2]
        np.add.at(inputs, (batch[:, 1], task[:, 1]), 1)
        keys = batch[:, 0] * self._task_count + task[:, 0]
        first_waiter = np.searchsorted(keys, np.arange(inputs.size + 1 if len(waits) else 0))
        waiters = batch[:, 1] << self._shift | task[:, 1]
        return inputs, first_waiter, waiters.astype(np.uint32), roots.astype(np.uint32)

    def _scratch(self, thread: int) -> tuple[np.ndarray, ...]:
        batches, slots, tasks = self.schedule.batches, len(self._slots), self._task_count
        resources = len(self.capacity) + len(self.hardware.comm_channels)

        tables = (
            (tasks, loop.PLACED),
            (slots, loop.GROUP),
            (resources, loop.RESOURCE),
            (batches << self._shift, loop.JOB),
            (batches, np.dtype(np.int64)),
            (slots + len(self.schedule.waits), loop.EVENT),
            (resources, loop.EVENT),
        )
        while len(self._scratches) <= thread:
            # The spare rows keep two threads' tables off one cache line.
            self._scratches.append(tuple(np.zeros(rows + 16, dtype)[:rows] for rows, dtype in tables))
        return self._scratches[thread]


def _task_tables(graph: LayerGraph, genes: Mapping[str, int]) -> tuple[np.ndarray, ...]:
    layers, count = graph.layers, len(graph.layers)
    edges: list[tuple[int, int]] = []  # target, bytes
    first_edges, incoming = [], [list[tuple[int, int]]() for _ in layers]
    for at, layer in enumerate(layers):
        first_edges.append(len(edges))
        for child in graph.children[at]:
            incoming[child].append((at, len(edges)))
            edges.append((child, layer.output))
        if not graph.children[at]:
            edges.append((count + at, 0))
    for layer in layers:
        first_edges.append(len(edges))
        edges += [(count + at, layers[at].gradient) for at in layer.parents]

    tasks: list[tuple[int, ...]] = []
    releases: list[int] = []
    for direction in (FORWARD, BACKWARD):
        for at, layer in enumerate(layers):
            readers, start = len(graph.children[at]), len(releases)
            keeps_output = layer.keeps_output and readers > 0
            releases += [e for parent, e in incoming[at] if (parent in layer.passing_parents) != direction]
            if direction == FORWARD:
                growth = layer.saved + (layer.output if readers else 0)
            else:
                made = sum(layers[parent].gradient for parent in layer.parents)
                growth = made - readers * layer.gradient - layer.saved
                releases += [len(edges) + at] if keeps_output else []
            indices = genes[layer.owner], first_edges[len(tasks)], start, keeps_output
            tasks.append((*indices, growth, layer.workspace[direction], layer.resident, layer.update))
    tasks.append((0, len(edges), len(releases), 0, 0, 0, 0, 0))
    slots = [(target, size, size / 2**30) for target, size in edges]
    slots += [(0, layer.output, 0) for layer in layers]
    return np.array(tasks, loop.TASK), np.array(slots, loop.SLOT), np.array(releases, np.uint32)


def _link_table(hardware: DeviceGraph) -> np.ndarray:
    count = len(hardware.devices)
    links = np.zeros((count, count), loop.LINK)
    links["channel"] = loop.NONE
    for index, device in enumerate(hardware.devices):
        for link in device.neighbours:
            channel = hardware.comm_channels[link.comm_channel]
            resource = count + link.comm_channel
            links[index, link.device] = resource, channel.bandwidth / 8, device.tick_ms, channel.latency_ms
    return links
