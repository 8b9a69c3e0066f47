"""A traced step, with all that its whole peak needs besides the graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perfkit.formats.graph import StepGraph
from perfkit.measure.memory import AllocationTrace
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import Shapes
from perfkit.memory.holdings import GradientLifetime, accumulated_bytes
from perfkit.recompute.planning.problem import Levels, made_from_the_batch
from perfkit.recompute.trace_log import TraceLog


@dataclass
class LossMemory:
    """What a tiled loss did in a traced step. The arrays' rows are moments, and their columns devices."""

    untiled: np.ndarray  # what plain training would hold of the logits and their like
    logits: np.ndarray  # one copy of the logits, from the projection until its backward
    projection_ms: float  # for all rows, once
    passes: float  # how often each row was projected
    products_in_forward: float  # of the projection's size, which are in the time of the loss's ops
    forward_ms: float  # of the other ops, which backward repeats


@dataclass(eq=False)
class StepTrace:
    """The graph of a step's activations, and the gradients made so far at each moment, on each device."""

    graph: StepGraph
    shapes: Shapes
    room: MemoryHeadroom  # with the gradients counted as always allocated
    accumulated: np.ndarray
    in_backward: np.ndarray
    saw_new_ops: bool = False
    saved_elements: int = 0
    loss: LossMemory | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        graph: StepGraph,
        shapes: Shapes,
        room: MemoryHeadroom,
        log: TraceLog,
        allocations: AllocationTrace | None,
    ) -> StepTrace:
        size = len(graph.moments), len(graph.devices)
        if allocations is None:  # Only the graph's own order is known.
            last_op = max((at for at, moment in enumerate(graph.moments) if moment.event == "op"), default=0)
            in_backward, accumulated = np.arange(size[0]) > last_op, np.zeros(size, dtype=np.int64)
            accumulated[in_backward] = sum(weight.nbytes for weight in graph.weights if weight.trainable)
            return cls(graph, shapes, room, accumulated, in_backward)
        starts = moment_starts(log, allocations)
        accumulated = np.stack([accumulated_bytes(allocations, d)[starts] for d in graph.devices], axis=1)
        return cls(graph, shapes, room, accumulated.reshape(size), starts >= allocations.backward_start)

    @cached_property
    def op_ms(self) -> float:
        return sum(op.forward_ms + op.backward_ms for op in self.graph.ops)

    @cached_property
    def bytes_to_run_an_op_twice(self) -> np.ndarray:
        """The most that an op's inputs and two copies of its output take, on each device."""
        graph, from_batch = self.graph, made_from_the_batch(self.graph)
        most = np.zeros(len(graph.devices), np.int64)
        for index, value in enumerate(graph.values):
            if value.op is not None and value.replay and from_batch[index]:
                inputs = {at for at in graph.ops[value.op].inputs if from_batch[at]}
                nbytes = 2 * value.nbytes + sum(graph.values[at].nbytes for at in inputs)
                most[value.device] = max(most[value.device], nbytes)
        return most

    def gradient_levels(self, gradients: GradientLifetime) -> np.ndarray:
        columns = enumerate(self.graph.devices)
        levels = [
            gradients.levels(device, self.accumulated[:, at], self.in_backward) for at, device in columns
        ]
        return np.stack(levels, axis=1)

    @cached_property
    def levels(self) -> Levels:
        return Levels.of(self.graph)

    def workspace_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the memory that is no value's: what goes with the batch, and what goes with the weights."""
        _, peak, of_weights = self.levels
        return peak - of_weights, of_weights

    @cached_property
    def value_levels(self) -> dict[str, np.ndarray]:
        """The live values at each moment: "activations", "of weights", and "casts" of frozen ones."""
        graph, from_batch = self.graph, made_from_the_batch(self.graph)
        born = {moment.subject: at for at, moment in enumerate(graph.moments) if moment.event == "op"}
        holders, ends = Counter[int](), dict[int, int]()
        for at, moment in enumerate(graph.moments):
            if change := {"save": 1, "release": -1, "forget": -1}.get(moment.event):
                holders[moment.subject] += change
                ends[moment.subject] = at if holders[moment.subject] < 0 else len(graph.moments)
        ends |= {v.overwrites: born[v.op] for v in graph.values if v.overwrites is not None and v.op in born}
        changes = {name: np.zeros((len(graph.moments) + 1, len(graph.devices)), np.int64) for name in _KINDS}
        for index, value in enumerate(graph.values):
            if value.op is not None and value.op in born:
                op = graph.ops[value.op]
                is_cast = (
                    bool(op.weights)
                    and not op.inputs
                    and not any(graph.weights[w].trainable for w in op.weights)
                )
                kind = _KINDS[2 if is_cast else not from_batch[index]]
                changes[kind][born[value.op], value.device] += value.nbytes
                changes[kind][ends.get(index, -1), value.device] -= value.nbytes
        return {name: np.cumsum(each, axis=0)[:-1] for name, each in changes.items()}


_KINDS = ("activations", "of weights", "casts")


def moment_starts(log: TraceLog, allocations: AllocationTrace) -> np.ndarray:
    return np.sort(np.array([allocations.timeline.marks[mark] for *_, mark in log.events], dtype=np.int64))
