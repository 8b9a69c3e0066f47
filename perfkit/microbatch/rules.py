"""What each event does with the samples of a batch, and how an event is recognised in another run."""

from __future__ import annotations

import enum
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.microbatch.events import OpCall

# Their whole numbers are sizes, which follow the batch's.
SHAPE_OPS = frozenset(
    {"view", "reshape", "expand", "repeat", "tile", "unflatten", "broadcast_to"}
    | {"new_zeros", "new_ones", "new_full", "new_empty"}
)
_MOST_DIMS = 6
_NOT_THE_USERS = (
    "torch.",
    "perfkit.microbatch.",
    "perfkit.pipeline.",
    "perfkit.memory.",
    "perfkit.patches",
    "contextlib",
)


class Kind(enum.Enum):
    """A tensor's relation to the samples. One with a row for each sample is labelled by that dimension."""

    __hash__ = object.__hash__  # Enum's own is slow, and every event's key holds these.
    SHARED = enum.auto()  # It has no samples in it, as a weight has none.
    TAIL = enum.auto()  # Samples have met in it, so only its value in the whole batch counts.
    INPUT = enum.auto()  # No event made it, so the whole batch's run computes its own.


Label = Kind | int
Key = tuple[Any, ...]


class Sum(enum.Enum):
    """How a reduction over the whole batch follows from those over its micro-batches."""

    TOTAL = enum.auto()
    MEAN_OF_ROWS = enum.auto()
    MEAN_OF_TARGETS = enum.auto()  # A cross-entropy divides by the weights of the targets that count.


class Rule(NamedTuple):
    """What an event outside the tail gives."""

    outputs: tuple[Label, ...] = ()
    sum: Sum | None = None
    sized: frozenset[Hashable] = frozenset()  # the arguments that may change with the batch size
    gets_the_batch: bool = False  # A unit may do so for its shape alone, as position embeddings do.


@dataclass
class Rules:
    """The events that can run a micro-batch at a time. Any other is in the tail, which is always exact."""

    needs_head: bool = False  # The step mixes its inputs before its first event, as mixup does.
    sees_functions: bool = False
    draw_dims: dict[Key, int] = field(default_factory=dict)  # where a random tensor has its rows
    always_kept: set[Hashable] = field(default_factory=set)  # values that only some micro-batches' tails read
    _general: dict[Key, Rule | None] = field(default_factory=dict)
    _by_occurrence: dict[Key, dict[int, Rule | None]] = field(default_factory=dict)
    _barred: set[Key] = field(default_factory=set)

    def __contains__(self, key: Key) -> bool:
        return key in self._general

    def find(self, key: Key, occurrence: int) -> Rule | None:
        if key in self._barred:
            return None
        return self._general.get(key) or self._by_occurrence.get(key, {}).get(occurrence)

    def learn(self, key: Key, occurrence: int, rule: Rule | None) -> None:
        seen = self._by_occurrence.setdefault(key, {})
        seen[occurrence] = rule
        self._general[key] = rule if all(other == rule for other in seen.values()) else None

    def update(self, other: Rules) -> None:
        self.needs_head |= other.needs_head
        self.sees_functions |= other.sees_functions
        self.draw_dims |= other.draw_dims
        self._general |= other._general
        self._by_occurrence |= other._by_occurrence

    def bar(self, key: Key) -> bool:
        """Puts an event in the tail for good. False if it was there already."""
        is_new = key not in self._barred
        self._barred.add(key)
        return is_new


class NotExact(Exception):
    """Micro-batches would not give this batch's result. `key` is the event to blame, if there is one."""

    def __init__(self, reason: str, key: Key | None = None) -> None:
        super().__init__(reason, key)
        self.reason, self.key = reason, key


class NotKept(NotExact):
    """The whole batch's tail reads a value that a micro-batch's did not, and so did not keep."""

    value: Hashable = None


class NotLinear(Exception):
    """The loss's gradient cannot be known until every micro-batch has run forward."""


def site_of(call: OpCall) -> Key:
    """Returns what an event has in common with the same event on any other batch."""
    if call.is_unit:
        return (call.name,)
    frame: Any = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    is_sized = call.name in SHAPE_OPS
    settings = (_setting(item, is_sized) for item in (*call.args, *call.kwargs.values()))
    return call.name, frame.f_code.co_name, frame.f_lineno, *settings


def _setting(item: Any, is_sized: bool) -> Hashable:
    """Keeps what could be a dimension or a choice, and leaves out what could be a size or a factor."""
    if isinstance(item, Tensor):
        return "tensor", item.dim()
    if isinstance(item, list | tuple):
        return tuple(_setting(part, is_sized) for part in item[:_MOST_DIMS])
    if isinstance(item, slice):
        return ":" if item == slice(None) else "slice"
    return item if item is None or isinstance(item, str | bool) else type(item).__name__


def key_of(site: Key, labels: Sequence[Label], call_dims: tuple[int, ...]) -> Key:
    return site, tuple(label for label in labels if label is not Kind.INPUT), call_dims


def dims_named(call: OpCall) -> tuple[int, ...]:
    """Returns the whole numbers that may name a dimension."""
    if call.is_unit or call.name not in _TAKES_DIMS:
        return ()
    items = (part for item in (*call.args, *call.kwargs.values()) for part in _flat(item))
    return tuple(item for item in items if type(item) is int and abs(item) <= _MOST_DIMS)


def _flat(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else (item,)


_TAKES_DIMS = frozenset(
    {"sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "var", "std", "norm", "logsumexp"}
    | {"softmax", "log_softmax", "normalize", "cumsum", "sort", "flip", "gather", "cat", "stack", "unbind"}
    | {"transpose", "permute", "movedim", "flatten", "squeeze", "unsqueeze", "any", "all"}
)


def describe(key: Key) -> str:
    """Names an event in a message."""
    name, *place = key[0]
    return name.removesuffix("()") if not place else f"{name} in {place[0]}, line {place[1]}"


def is_close(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal but for the rounding of a kernel that ran at another size."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if torch.equal(first, second):
        return True
    if not first.is_floating_point():
        return False
    rounding = 4 * torch.finfo(first.dtype).eps
    return bool(torch.isclose(first, second, rounding, rounding * 1e-2, equal_nan=True).all())
