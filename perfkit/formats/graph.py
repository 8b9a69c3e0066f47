"""The traced step: ATen ops with their time, the values they read and write, and the modules that ran them.

A value is one version of one storage. `moments` lists the step's memory events, with the memory that
no plan changes, so that the peak under any plan can be computed without running it.
"""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from perfkit.formats.files import Document, Record
from perfkit.formats.limits import MAX_DEVICES, MAX_OPS

_MOST_BYTES = 2**46  # Sums of such sizes still fit in 64 bits.
Bytes = Annotated[int, Field(ge=0, le=_MOST_BYTES)]
SignedBytes = Annotated[int, Field(ge=-_MOST_BYTES, le=_MOST_BYTES)]
Ms = Annotated[float, Field(ge=0, le=1e12)]


_given_fields: dict[frozenset[str], set[str]] = {}


class _Part(Record):
    """One of a graph's many records. They share pydantic's set of given fields, most of their size."""

    def model_post_init(self, context: object) -> None:
        given = self.model_fields_set
        object.__setattr__(self, "__pydantic_fields_set__", _given_fields.setdefault(frozenset(given), given))


class Weight(_Part):
    """A parameter's or buffer's storage. Tied weights are one `Weight` with several names."""

    names: list[str]
    nbytes: Bytes
    trainable: bool


class Operand(_Part):
    """A tensor as an op saw it, which may be a view of a value or of a weight."""

    shape: list[NonNegativeInt]
    dtype: str  # "float32"
    itemsize: NonNegativeInt
    value: NonNegativeInt | None = None
    weight: NonNegativeInt | None = None
    needs_gradient: bool = False


class Op(_Part):
    """A forward op that made or overwrote a value. Views are not ops."""

    name: str  # "convolution"
    module: str  # "" is the LightningModule
    inputs: list[NonNegativeInt]  # values
    weights: list[NonNegativeInt] = Field(default_factory=list)
    forward_ms: Ms
    backward_ms: Ms = 0.0
    flops: NonNegativeInt = 0  # forward only, for the ops that torch's flop counter knows
    operands: list[Operand] = Field(default_factory=list)
    # Its positional arguments that are whole numbers or lists of them, such as strides. Others are None.
    settings: list[int | list[int] | None] = Field(default_factory=list)


class Replay(_Part):
    """How to recompute a value, and what that costs."""

    inputs: list[NonNegativeInt]  # values; a shortcut's differ from its op's
    ms: Ms
    workspace_bytes: Bytes = 0
    residue_bytes: Bytes = 0  # held in the value's place: a packed mask, a random state
    prepare_ms: Ms = 0.0  # what making the residue adds to forward
    overwrites: NonNegativeInt | None = None  # the input that an in-place op writes
    shortcut: str | None = None


class Value(_Part):
    """One version of one storage: a tensor of the batch, or an op's result."""

    key: str  # module path, op and occurrence: what plans go by
    op: NonNegativeInt | None  # None for a tensor of the batch
    nbytes: Bytes
    shape: list[NonNegativeInt] = Field(default_factory=list)
    device: NonNegativeInt = 0  # index into StepGraph.devices
    overwrites: NonNegativeInt | None = None  # the storage's previous value
    replay: Replay | None = None
    kept_because: str | None = None  # a safety rule worth telling the user of


class MemoryEvent(_Part):
    """An event in the step, with the memory in use from then until the next one.

    op: forward op `subject` runs. save, read, release: autograd takes, reads or lets go of value
    `subject`. forget: the user's code lets go of it. other: anything else, such as a backward kernel.
    """

    event: Literal["op", "save", "read", "release", "forget", "other"]
    subject: NonNegativeInt = 0
    # For each device: activation bytes that are not values, at the start and at the peak.
    start_bytes: list[SignedBytes]
    peak_bytes: list[SignedBytes]
    fixed_bytes: list[SignedBytes]  # the part of the peak that is sized like weights, and not by the batch


class StepGraph(Document):
    """One traced training step: its ops, values, weights and memory events."""

    format: str = "perfkit.step-graph"
    version: int = 1
    model: str  # the LightningModule's class
    input_shapes: list[list[NonNegativeInt]]
    devices: list[str] = Field(max_length=MAX_DEVICES)
    weights: list[Weight]
    optimizer_state_share: float = Field(default=0.0, ge=0, le=1e6)  # state bytes for each trainable byte
    ops: list[Op] = Field(max_length=MAX_OPS)
    values: list[Value] = Field(max_length=MAX_OPS)
    moments: list[MemoryEvent]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        def check(what: str, indices: list[int | None], count: int) -> None:
            if wrong := [index for index in indices if index is not None and index >= count]:
                raise ValueError(f"{what} {wrong[0]} is referred to, but there are only {count}")

        for op in self.ops:
            check("value", [*op.inputs, *(operand.value for operand in op.operands)], len(self.values))
            check("weight", [*op.weights, *(operand.weight for operand in op.operands)], len(self.weights))
        for value in self.values:
            replay = value.replay
            replayed = [*replay.inputs, replay.overwrites] if replay else []
            check("value", [value.overwrites, *replayed], len(self.values))
            check("op", [value.op], len(self.ops))
            check("device", [value.device], len(self.devices))
        for moment in self.moments:
            if moment.event != "other":
                kind, count = ("op", len(self.ops)) if moment.event == "op" else ("value", len(self.values))
                check(kind, [moment.subject], count)
            figures = (moment.start_bytes, moment.peak_bytes, moment.fixed_bytes)
            if any(len(figure) != len(self.devices) for figure in figures):
                raise ValueError("each entry of moments needs one figure for each device")
        return self
