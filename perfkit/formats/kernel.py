"""One op at one shape, forward and backward: the unit that is timed, cached and looked up in profiles."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from pydantic import PositiveFloat

from perfkit.formats.files import Document, Record

Pair = tuple[int, int]
WINDOWED = ("conv", "max_pool", "avg_pool")
_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float64": 8}
# How often forward and backward go over an input and an output. Most pointwise ops are like ReLU.
_PASSES = {"conv": (3, 3), "linear": (3, 3), "batch_norm": (6, 2), "max_pool": (3, 6), "add": (2, 1)}
_PASSES |= {"avg_pool": (2, 2), "adaptive_pool": (2, 2), "cat": (0, 2), "dropout": (3, 3), "copy": (1, 1)}


@dataclass(frozen=True, slots=True)
class Kernel:
    """One op with its input shape and settings."""

    op: str  # conv, linear, max_pool, avg_pool, adaptive_pool, batch_norm, dropout, add, cat, relu_, gelu...
    shape: tuple[int, ...]  # of its input; for cat, of its output
    dtype: str = "float32"
    filters: int = 0
    window: Pair = (1, 1)  # for adaptive_pool, the output's size
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1  # for cat, the number of inputs
    bias: bool = False
    input_gradient: bool = True
    weight_gradient: bool = True
    batch_statistics: bool = True  # False for a batch norm in evaluation mode

    def reach(self, axis: int) -> int:
        """Returns the input rows (axis 2) or columns (axis 3) under one window."""
        return (self.window[axis - 2] - 1) * self.dilation[axis - 2] + 1

    @property
    def output_shape(self) -> tuple[int, ...]:
        sides = self.window if self.op == "adaptive_pool" else self.shape[2:]
        if self.op in WINDOWED:
            sides = tuple(
                (self.shape[axis] + 2 * self.padding[axis - 2] - self.reach(axis)) // self.stride[axis - 2]
                + 1
                for axis in (2, 3)
            )
        return self.shape[0], self.filters or self.shape[1], *sides

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of a conv's or a linear's weight."""
        return self.filters, self.shape[1] // self.groups, *(self.window if self.op == "conv" else ())

    @property
    def flops(self) -> int:
        """The FLOPs of its three matrix products: one in forward, and two in backward."""
        return 6 * prod(self.output_shape) * prod(self.weight_shape[1:]) if self.filters else 0

    @property
    def traffic(self) -> int:
        """Roughly the bytes that it reads and writes."""
        of_input, of_output = _PASSES.get(self.op.rstrip("_"), (2, 3))
        count = (
            of_input * prod(self.shape) + of_output * prod(self.output_shape) + 3 * prod(self.weight_shape)
        )
        return count * _ITEMSIZES.get(self.dtype, 4)


class KernelTime(Record):
    """The measured time of one kernel, forward and backward together."""

    kernel: Kernel
    ms: PositiveFloat


class KernelTimes(Document):
    """The cache file of kernel times for one kind of hardware and one torch version."""

    format: str = "perfkit.kernel-times"
    version: int = 1
    hardware: str
    torch_version: str
    times: list[KernelTime]
