"""Divides a batch into micro-batches, and counts the samples of each."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError

Splitter = Callable[[Any, int], Sequence[Any]]
_PLAIN = (str, bytes, Number)
_REMEDY = (
    "Give PipelineStrategy split_batch=, a function of the batch and a count that returns a list of at most "
    "that many micro-batches."
)


class CannotSlice(Exception):
    """A batch has no evident row for each sample. The message names a pipeline's remedy."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # It can follow "because".

    def __str__(self) -> str:
        return f"{self.reason[0].upper()}{self.reason[1:]}. {_REMEDY}"


class Microbatch(NamedTuple):
    """A part of a batch."""

    batch: Any
    samples: int
    rows: range | None = None  # in the batch, where it was sliced


def sliced(batch: Any, samples: int | None, count: int) -> list[Microbatch]:
    """As `torch.tensor_split` would. A batch with fewer samples than `count` gives fewer micro-batches."""
    if not samples:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(batch)[:8]) or "no tensors"
        raise CannotSlice(
            f"the batch ({type(batch).__name__} with {shapes}) cannot plainly be sliced into micro-batches: "
            "its parts do not all begin with the loader's batch size"
        )
    count = min(count, samples)
    sizes = [samples // count + (at < samples % count) for at in range(count)]
    rows = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [Microbatch(rows_of(batch, slice(own.start, own.stop)), len(own), own) for own in rows]


def rows_of(data: Any, rows: slice | list[int]) -> Any:
    if data is None or isinstance(data, _PLAIN):
        return data
    if isinstance(data, Tensor | np.ndarray) and not getattr(data, "is_nested", False):
        return data[rows] if data.ndim else data
    if isinstance(data, list | tuple):
        if data and isinstance(data[0], _PLAIN) and isinstance(data[-1], _PLAIN):
            parts = data[rows] if isinstance(rows, slice) else [data[row] for row in rows]
        else:
            parts = [rows_of(part, rows) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    if isinstance(data, Mapping) and hasattr(data, "__setitem__"):
        twin: Any = copy.copy(data)
        for key, part in data.items():
            twin[key] = rows_of(part, rows)
        return twin
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        twin = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(twin, field.name, rows_of(getattr(data, field.name), rows))
        return twin
    raise CannotSlice(
        f"the batch holds a {type(data).__name__}, which cannot plainly be sliced into micro-batches"
    )


def split_by(splitter: Splitter, batch: Any, count: int, stated: int | None) -> list[Microbatch]:
    """`stated` is the loader's batch size."""
    pieces = splitter(batch, count)
    pieces = list(pieces) if hasattr(pieces, "__next__") else pieces
    if not isinstance(pieces, list | tuple) or not 0 < len(pieces) <= count:
        found = f"{len(pieces)} parts" if isinstance(pieces, list | tuple) else f"a {type(pieces).__name__}"
        raise PerfkitError(f"split_batch returned {found}. Return a list of 1 to {count} micro-batches.")
    if all(type(piece) is tuple and len(piece) == 2 and type(piece[1]) is int for piece in pieces):
        counted = [Microbatch(*piece) for piece in pieces]
    else:
        counted = list(map(Microbatch, pieces, _samples_in(pieces, batch, stated)))
    if min(piece.samples for piece in counted) < 0 or not any(piece.samples for piece in counted):
        raise PerfkitError("split_batch returned micro-batches with no samples. Return those that have some.")
    return [piece for piece in counted if piece.samples]


def _samples_in(pieces: Sequence[Any], batch: Any, stated: int | None) -> Sequence[int]:
    """The pieces' lengths along an axis on which they add up to the batch."""
    totals = {size for sizes in _lengths(batch) for size in sizes}
    lengths = [_lengths(piece) for piece in pieces]
    found: set[tuple[int, ...]] = set()
    for twins in zip(*lengths, strict=False):
        found |= {sizes for sizes in zip(*twins, strict=False) if sum(sizes) in totals}
    if len(pieces) == 1:
        return [stated or 1]
    if stated is not None:  # Only the last batch may be smaller.
        found = {s for s in found if sum(s) == stated} or {s for s in found if sum(s) < stated}
    shares = {tuple(size / sum(sizes) for size in sizes) for sizes in found if sum(sizes)}
    if len(shares) == 1:
        return min(found, key=sum)
    if not shares and all(sizes == lengths[0] for sizes in lengths) and lengths[0]:
        return [1] * len(pieces)  # They are alike in every size.
    raise PerfkitError(
        "The number of samples in each of split_batch's micro-batches is not evident, and it weights their "
        "losses. Return pairs: [(micro_batch, number_of_samples), ...]."
    )


def _lengths(data: Any) -> list[tuple[int, ...]]:
    """The shapes of its tensors, and the lengths of its lists of samples, outermost first."""
    if isinstance(data, Tensor | np.ndarray):
        return [tuple(data.shape)]
    if isinstance(data, Mapping):
        return [sizes for part in data.values() for sizes in _lengths(part)]
    if isinstance(data, list | tuple):
        inner = [_lengths(part) for part in data]
        is_samples = isinstance(data, list) and len({tuple(map(len, sizes)) for sizes in inner}) <= 1
        return [(len(data),)] * is_samples + [
            sizes for part in inner[: None if not is_samples else 2] for sizes in part
        ]
    return [] if isinstance(data, type) else _lengths(vars(data)) if hasattr(data, "__dict__") else []
