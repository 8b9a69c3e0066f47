"""Turns the tracer's notes and the memory meter's allocations into a `StepGraph`."""

from __future__ import annotations

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from perfkit.formats.checkpoint_plan import value_key
from perfkit.formats.graph import MemoryEvent, Op, Replay, StepGraph, Value
from perfkit.measure.allocations import Allocation
from perfkit.measure.memory import AllocationTrace
from perfkit.recompute.checked import Output, ReplayChecks
from perfkit.recompute.trace_log import Timing, TraceLog, ValueEntry

Key = TypeVar("Key")


@dataclass(frozen=True)
class ShortcutCost:
    """A shortcut's cost per byte of output. It is timed on its first trace only, and scaled after that."""

    ms: float
    workspace: float


def build_graph(
    log: TraceLog,
    allocations: AllocationTrace | None,
    checks: ReplayChecks,
    shortcut_costs: dict[Output, ShortcutCost],
) -> StepGraph:
    """Returns the traced step's graph. Without `allocations`, memory comes from the tensors' sizes.

    It adds to `shortcut_costs`, and marks in `allocations` what outlived the step.
    """
    devices = sorted(
        {*(value.device for value in log.values), *(allocations.devices if allocations else ())}
    ) or ["cpu"]
    memory = _MeasuredMemory(log, allocations, devices) if allocations else _EstimatedMemory(log, devices)
    times = _Times(log, checks)
    for entry in log.values:
        if entry.replay and entry.output in log.trials and checks.exact.get(entry.output):
            ms, workspace = times.trial_ms(entry), memory.trial_workspace(entry)
            shortcut_costs[entry.output] = ShortcutCost(ms / entry.nbytes, workspace / entry.nbytes)

    def replay_of(index: int, entry: ValueEntry) -> Replay | None:
        if entry.replay is None or entry.op is None or entry.output in checks.kept or index in memory.unowned:
            return None
        ms, workspace = times.forward_ms(entry.op), memory.op_workspace(entry)
        if shortcut := checks.exact[entry.output]:
            cost = shortcut_costs.get(entry.output, ShortcutCost(ms / entry.nbytes, 1.0))
            ms, workspace = cost.ms * entry.nbytes, round(cost.workspace * entry.nbytes)
        return Replay(
            inputs=entry.replay.inputs,
            ms=ms,
            workspace_bytes=workspace,
            residue_bytes=entry.replay.residue_bytes,
            prepare_ms=times.prepare_ms(entry),
            overwrites=entry.replay.overwrites,
            shortcut=shortcut.name if shortcut else None,
        )

    ops = [
        Op(
            name=entry.key[1],
            module=entry.key[0],
            inputs=entry.inputs,
            weights=entry.weights,
            forward_ms=times.forward_ms(index),
            backward_ms=times.backward_ms(index),
            flops=entry.flops,
            operands=entry.operands,
            settings=entry.settings,
        )
        for index, entry in enumerate(log.ops)
    ]
    values = [
        Value(
            key=value_key(*entry.output),
            op=entry.op,
            nbytes=0 if index in memory.unowned else entry.nbytes,
            shape=entry.shape,
            device=devices.index(entry.device),
            overwrites=entry.overwrites,
            replay=replay_of(index, entry),
            kept_because=checks.kept.get(entry.output),
        )
        for index, entry in enumerate(log.values)
    ]
    return StepGraph(
        model=log.model,
        input_shapes=log.input_shapes,
        devices=devices,
        weights=log.weights,
        ops=ops,
        values=values,
        moments=memory.moments(),
    )


def _ms(timing: Timing) -> float:
    return timing[0].ms_until(timing[1])


def _pooled(samples: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """Gives ops that do the same work their lower median time, since one step's times are noisy."""
    groups: dict[Key, list[float]] = defaultdict(list)
    for key, ms in samples:
        groups[key].append(ms)
    return {key: statistics.median_low(group) for key, group in groups.items()}


class _Times:
    def __init__(self, log: TraceLog, checks: ReplayChecks) -> None:
        self._ops = log.ops
        tried = [entry for entry in log.values if entry.replay and entry.output in log.trials]
        # Trying an in-place op includes a copy, which a replay usually avoids.
        reruns = [e for e in tried if not checks.exact.get(e.output) and e.overwrites is None]
        samples = [(op.signature, _ms(op.timing)) for op in log.ops]
        samples += [(self._kind(entry)[0], _ms(log.trials[entry.output].timing)) for entry in reruns]
        self._forward = _pooled(samples)
        for entry in tried:  # Yet that is a bound on a first call that was slow to start.
            if entry.overwrites is not None and not checks.exact.get(entry.output):
                signature = self._kind(entry)[0]
                self._forward[signature] = min(self._forward[signature], _ms(log.trials[entry.output].timing))
        self._trials = _pooled((self._kind(entry), _ms(log.trials[entry.output].timing)) for entry in tried)
        self._preparations = _pooled(
            (self._kind(entry), _ms(entry.replay.preparation))
            for entry in log.values
            if entry.replay and entry.replay.preparation
        )
        backward: dict[int, float] = defaultdict(float)
        for node in log.nodes:
            if node.op is not None and node.end is not None:
                backward[node.op] += max(0.0, _ms((node.start, node.end)) - sum(map(_ms, node.overheads)))
        self._has_backward = set(backward)
        self._backward = _pooled((log.ops[op].signature, ms) for op, ms in backward.items())

    def _kind(self, entry: ValueEntry) -> tuple[Any, int]:
        return self._ops[entry.op or 0].signature, entry.output[1]

    def forward_ms(self, op: int) -> float:
        return self._forward[self._ops[op].signature]

    def backward_ms(self, op: int) -> float:
        return self._backward[self._ops[op].signature] if op in self._has_backward else 0.0

    def trial_ms(self, entry: ValueEntry) -> float:
        return self._trials[self._kind(entry)]

    def prepare_ms(self, entry: ValueEntry) -> float:
        return self._preparations.get(self._kind(entry), 0.0)


class _MeasuredMemory:
    """Splits the step's allocations into values, perfkit's own, and the rest, which no plan changes."""

    def __init__(self, log: TraceLog, allocations: AllocationTrace, devices: list[str]) -> None:
        self._log, self._devices = log, devices
        timeline = allocations.timeline
        self._marks = timeline.marks
        self.unowned: set[int] = set()  # values whose memory is not theirs to give up, such as a new buffer
        self._births: dict[int, list[Allocation]] = defaultdict(list)
        edges = sorted(self._marks[mark] for span in log.overheads for mark in span)
        own = [block for block in timeline.blocks if bisect.bisect(edges, block.born) % 2]
        blocks = {
            index: timeline.block_at(entry.address, self._marks[log.ops[entry.op].end_mark])
            for index, entry in enumerate(log.values)
            if entry.op is not None and entry.overwrites is None
        }
        # What outlives the step and is no result of it was allocated for good: a workspace, or a cache.
        constants, sizes = log.constants(), {value.nbytes for value in log.values}
        results = {block for index, block in blocks.items() if index not in constants}
        results.update(block for block in own if block.nbytes in sizes)  # replays, in a retained graph
        allocations.mark_as_static(block for block in allocations.survivors() if block not in results)
        for index, entry in enumerate(log.values):
            if entry.op is None:
                continue
            if entry.overwrites is not None:
                self.unowned.update({index} if entry.overwrites in self.unowned else ())
            elif (block := blocks[index]) is None or block not in allocations.activations or entry.resized:
                self.unowned.add(index)
            else:
                self._births[entry.op].append(block)
        of_values = {block for blocks in self._births.values() for block in blocks}
        rest = allocations.activations.keys() - of_values - set(own)
        self._rest = np.array([allocations.activation_levels(device, rest) for device in devices])
        self._own = timeline.levels((block.born, block.freed, block.nbytes) for block in own)
        weight_sizes = {weight.nbytes for weight in log.weights} - {value.nbytes for value in log.values}
        of_the_batch = [block for block in rest if block.nbytes not in weight_sizes]
        self._growing = np.array([allocations.activation_levels(device, of_the_batch) for device in devices])
        self._starts = [self._marks[mark] for _, _, mark in log.events]
        self._op_starts = {op: self._marks[mark] for event, op, mark in log.events if event == "op"}

    def _op_peak(self, op: int) -> np.ndarray:
        """The most in use while the op ran, less its outputs: a workspace may go before they come."""
        start, end = self._op_starts[op], self._marks[self._log.ops[op].end_mark] + 1
        levels = self._rest[:, start:end].copy()
        for block in self._births[op]:
            levels[self._devices.index(block.device), : max(0, block.born - start)] -= block.nbytes
        return levels.max(axis=1)

    def op_workspace(self, entry: ValueEntry) -> int:
        assert entry.op is not None
        device = self._devices.index(entry.device)
        outputs = sum(block.nbytes for block in self._births[entry.op])
        siblings = max(0, outputs - entry.nbytes)
        return (
            max(0, int(self._op_peak(entry.op)[device] - self._rest[device, self._op_starts[entry.op]]))
            + siblings
        )

    def trial_workspace(self, entry: ValueEntry) -> int:
        trial = self._log.trials[entry.output]
        levels = self._own[self._marks[trial.first_mark] : self._marks[trial.last_mark] + 1]
        return max(0, int(levels.max() - levels[0]) - entry.nbytes)

    def moments(self) -> list[MemoryEvent]:
        events = sorted(zip(self._starts, self._log.events, strict=True))
        starts = [start for start, _ in events]
        peaks = np.maximum.reduceat(self._rest, starts, axis=1).T
        fixed = peaks - np.maximum.reduceat(self._growing, starts, axis=1).T
        return [
            MemoryEvent(
                event=event,  # type: ignore[arg-type]
                subject=subject,
                start_bytes=self._rest[:, start].tolist(),
                peak_bytes=(self._op_peak(subject) if event == "op" else peaks[at]).tolist(),
                fixed_bytes=fixed[at].tolist(),
            )
            for at, (start, (event, subject, _)) in enumerate(events)
        ]


class _EstimatedMemory:
    """Memory from the tensors' sizes, where the device or another profiler hid the allocations."""

    def __init__(self, log: TraceLog, devices: list[str]) -> None:
        self._log, self._devices = log, devices
        ended = {subject for event, subject, _ in log.events if event == "forget"}
        ended.update(value.overwrites for value in log.values if value.overwrites is not None)
        self.unowned = log.constants() - ended
        for index in sorted(self.unowned):
            while (earlier := log.values[index].overwrites) is not None:
                self.unowned.add(index := earlier)

    def op_workspace(self, entry: ValueEntry) -> int:
        return 0

    def trial_workspace(self, entry: ValueEntry) -> int:
        return 0

    def moments(self) -> list[MemoryEvent]:
        log = self._log
        made: dict[int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(log.values):
            made[value.op].append(index)
        nodes = {node.event: node.op for node in log.nodes}
        working = [0] * len(self._devices)
        moments = []
        for at, (event, subject, _) in enumerate(log.events):
            if at in nodes:  # A backward node holds a gradient for each operand and output, and a workspace.
                working, op = [0] * len(self._devices), nodes[at]
                for index in () if op is None else (*log.ops[op].inputs, *made[op]):
                    working[self._devices.index(log.values[index].device)] += 2 * log.values[index].nbytes
            figures = {"start_bytes": working, "peak_bytes": working, "fixed_bytes": [0] * len(working)}
            moments.append(MemoryEvent(event=event, subject=subject, **figures))  # type: ignore[arg-type]
        return moments
