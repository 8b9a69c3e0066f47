"""The tracer's raw notes. Times and allocations are read only once the step is over."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from perfkit._torch.tensors import storage_id
from perfkit.core.storages import storages_of
from perfkit.formats.checkpoint_plan import OpKey
from perfkit.formats.graph import Operand, Weight
from perfkit.measure.step_clock import Stamp
from perfkit.recompute.checked import Output

Timing = tuple[Stamp, Stamp]


@dataclass(slots=True)
class OpEntry:
    """One op of the traced step."""

    key: OpKey
    inputs: list[int]
    weights: list[int]
    timing: Timing
    signature: Any  # Ops with the same signature do the same work.
    flops: int
    end_mark: int
    operands: list[Operand]
    settings: list[int | list[int] | None]


@dataclass(slots=True)
class ReplayEntry:
    """What the replay of a value reads, holds and overwrites."""

    inputs: list[int]
    residue_bytes: int
    overwrites: int | None
    preparation: Timing | None


@dataclass(slots=True)
class ValueEntry:
    """One version of one storage in the traced step."""

    output: Output
    op: int | None
    nbytes: int
    shape: list[int]
    device: str
    address: int
    overwrites: int | None
    replay: ReplayEntry | None = None
    resized: bool = False


@dataclass(slots=True)
class ReplayTrial:
    """The replay that was run to check an output."""

    timing: Timing
    first_mark: int
    last_mark: int


@dataclass(slots=True)
class NodeEntry:
    """A backward node. It lasts until the next begins."""

    op: int | None
    event: int
    start: Stamp
    end: Stamp | None = None
    overheads: list[Timing] = field(default_factory=list)


@dataclass
class TraceLog:
    """All that the tracer noted in one step."""

    model: str
    input_shapes: list[list[int]]
    weights: list[Weight]
    ops: list[OpEntry] = field(default_factory=list)
    values: list[ValueEntry] = field(default_factory=list)
    events: list[tuple[str, int, int]] = field(default_factory=list)  # event, subject, mark
    trials: dict[Output, ReplayTrial] = field(default_factory=dict)
    nodes: list[NodeEntry] = field(default_factory=list)
    overheads: list[tuple[int, int]] = field(default_factory=list)  # marks around perfkit's own work

    def note_resized(self, index: int) -> None:
        """Notes that the storage's owner frees and refills it, as FSDP does, whatever the plan."""
        while (earlier := self.values[index].overwrites) is not None:
            index = earlier
        self.values[index].resized = True

    def constants(self) -> set[int]:
        """Returns the values that depend neither on the batch nor on a trainable weight."""
        found: set[int] = set()
        for index, value in enumerate(self.values):
            if value.op is not None:
                op = self.ops[value.op]
                is_trained = any(self.weights[at].trainable for at in op.weights)
                reads_nothing = op.key[1].startswith("new_")  # such as `x.new_empty`
                if reads_nothing or (not is_trained and found.issuperset(op.inputs)):
                    found.add(index)
        return found

    def begin_node(self, op: int | None, device: torch.device | None, event: int) -> None:
        if self.nodes:
            self.nodes[-1].end = Stamp(self.nodes[-1].start.device)
        self.nodes.append(NodeEntry(op, event, Stamp(device)))

    def running_device(self) -> torch.device | None:
        if self.nodes and self.nodes[-1].op is not None:
            return self.nodes[-1].start.device
        return self.ops[-1].timing[0].device if self.ops else None

    def add_overhead(self, first_mark: int, last_mark: int, start: Stamp, end: Stamp) -> None:
        self.overheads.append((first_mark, last_mark))
        if self.nodes:
            self.nodes[-1].overheads.append((start, end))


def weights_of(model: nn.Module) -> tuple[list[Weight], dict[int, int]]:
    """Returns the model's weights, and each one's index by the address of its storage object."""
    weights: list[Weight] = []
    indices: dict[int, int] = {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for name, tensor in named:
        for storage in storages_of(tensor):
            if storage_id(storage) not in indices:
                indices[storage_id(storage)] = len(weights)
                weights.append(Weight(names=[], nbytes=storage.nbytes(), trainable=tensor.requires_grad))
            weights[indices[storage_id(storage)]].names.append(name)
    return weights, indices
