"""Which box of a tensor each rank holds or needs. Sizes are of the batch over all ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from perfkit.formats.parallel_plan import By, Split, shard_range

Shape = tuple[int, ...]
Span = tuple[int, int]
Box = tuple[Span, ...]
Layout = tuple[Box, ...]  # a box for each rank

CACHE_SIZE = 4096
_DIMS: dict[By, int] = {"single": 0, "sample": 0, "filter": 1, "channel": 1, "height": 2, "width": 3}
_NAMES: tuple[By, ...] = ("sample", "channel", "height", "width")


class Partition(NamedTuple):
    """How a tensor is divided: along `dim`, over neighbouring ranks."""

    dim: int
    ranks: range

    @classmethod
    def of_output(cls, split: Split) -> Partition:
        return cls(_DIMS[split.by], split.ranks)

    @classmethod
    def data_parallel(cls, world: int) -> Partition:
        """Returns the partition in which each rank has its own samples, as under DDP."""
        return cls(0, range(world))


@functools.cache
def split_that_follows(partition: Partition) -> Split:
    """Returns the split of a layer that leaves its input where it is."""
    count = len(partition.ranks)
    return Split(
        by=_NAMES[partition.dim] if count > 1 else "single", devices=count, first=partition.ranks.start
    )


class Window(NamedTuple):
    """How a convolution or a pooling slides along one dimension."""

    extent: int  # dilation included
    stride: int
    padding: int
    ceil_mode: bool = False

    def output_size(self, size: int) -> int:
        count = (
            size + 2 * self.padding - self.extent + self.ceil_mode * (self.stride - 1)
        ) // self.stride + 1
        return count - (self.ceil_mode and (count - 1) * self.stride >= size + self.padding)

    def reads(self, outputs: Span, size: int) -> Span:
        """Returns the inputs that give these outputs under the op's own padding, plus a few to crop.

            input    0 1 2 3|4 5 6 7      extent 3, stride 1, padding 1
            rank 1       (p)3 4 5 6 7(p)
            output          x 4 5 6 7     x saw padding where input 2 should be

        The start is a multiple of the stride, so that the windows fall where they do in the whole.
        """
        spoilt = -(-self.padding // self.stride)
        start = min(max(0, outputs[0] - spoilt), (size - 1) // self.stride) * self.stride
        stop = min(size, (outputs[1] - 1) * self.stride - self.padding + self.extent)
        return start, max(stop, start + 1)


def extents(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(extents(box))


def overlap(one: Box, other: Box) -> Box:
    starts = (max(a[0], b[0]) for a, b in zip(one, other, strict=True))
    return tuple((start, max(start, min(a[1], b[1]))) for start, a, b in zip(starts, one, other, strict=True))


def slab(shape: Shape, dim: int, span: Span | None) -> Box:
    """Returns the box that is all of `shape` but for a span of one dimension. With no span, it is empty."""
    if span is None:
        return ((0, 0),) * len(shape)
    return tuple(span if at == dim else (0, size) for at, size in enumerate(shape))


@functools.lru_cache(CACHE_SIZE)
def layout_of(shape: Shape, rows: Shape, partition: Partition) -> Layout:
    """Returns each rank's box. `rows` is each rank's own number of samples."""
    if partition == Partition.data_parallel(len(rows)):
        return tuple(slab(shape, 0, span) for span in pairwise(accumulate(rows, initial=0)))
    spans = {
        rank: shard_range(shape[partition.dim], len(partition.ranks), at)
        for at, rank in enumerate(partition.ranks)
    }
    return tuple(slab(shape, partition.dim, spans.get(rank)) for rank in range(len(rows)))


def layout_for(outputs: Layout, shape: Shape, dim: int, reads: Callable[[Span], Span]) -> Layout:
    """Returns what each rank needs of an input, given what its span of the output reads along `dim`."""
    return tuple(slab(shape, dim, reads(box[dim]) if volume(box) else None) for box in outputs)
