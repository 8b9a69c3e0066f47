"""The ways to split a layer: which are possible, what a device then computes, and what it holds and needs."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from perfkit.formats.kernel import WINDOWED, Kernel
from perfkit.formats.parallel_plan import SPLITS, By, Split, shard_range
from perfkit.layer_parallel.planning.hardware import Shard
from perfkit.layer_parallel.planning.layers import Network, SplittableLayer

_AXES = {"single": 0, "sample": 0, "filter": 1, "channel": 1, "height": 2, "width": 3}


class Configuration(NamedTuple):
    """A split over a number of devices, without saying which devices."""

    by: By
    devices: int

    def at(self, first: int) -> Split:
        return Split(by=self.by, devices=self.devices, first=first)

    @property
    def axis(self) -> int:
        """The axis of the layer's output that is divided."""
        return _AXES[self.by]

    @property
    def divides_weights(self) -> bool:
        return self.axis == 1


SINGLE = Configuration("single", 1)


def data_parallel(devices: int) -> Configuration:
    """Returns the configuration in which batches arrive, and in which fixed layers run."""
    return Configuration("sample", devices) if devices > 1 else SINGLE


def device_counts(devices: int) -> list[int]:
    return sorted({2**power for power in range(devices.bit_length())} | {devices})


def configurations_of(layer: SplittableLayer, devices: int) -> list[Configuration]:
    """Returns those that leave no device empty, and data parallelism, which may."""
    if layer.is_fixed:
        return [data_parallel(devices)]
    every = [Configuration(by, count) for count in device_counts(devices)[1:] for by in SPLITS[1:]]
    return [SINGLE, *(each for each in every if each == data_parallel(devices) or _fills_shards(layer, each))]


def count_configurations(network: Network, devices: int) -> list[int]:
    """Returns the number of configurations of each layer that can be split."""
    return [len(configurations_of(layer, devices)) for layer in network.layers if not layer.is_fixed]


def can_split(layer: SplittableLayer, by: By) -> bool:
    if layer.is_fixed or by in ("single", "sample"):
        return not layer.is_fixed
    head = layer.kernels[0]
    if by in ("height", "width"):
        # The output is larger than the kernel's own figure when a pool rounds up.
        return len(layer.shape) == 4 and head.op != "adaptive_pool" and head.output_shape == layer.shape
    if head.filters:
        return head.groups == 1
    return by == "channel" and head.op != "cat"


def _fills_shards(layer: SplittableLayer, configuration: Configuration) -> bool:
    by, count = configuration
    if not can_split(layer, by):
        return False
    sizes = [layer.shape[configuration.axis], *([layer.kernels[0].shape[1]] if by == "channel" else [])]
    return all(shard_range(size, count, count - 1)[0] < size for size in sizes)


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]


def largest_share(size: int, count: int) -> float:
    return shard_range(size, count, 0)[1] / size


def shards_of_layer(layer: SplittableLayer, configuration: Configuration) -> list[Shard]:
    """Returns the kernels that the device with the largest shard runs."""
    if layer.is_fixed:
        return []
    head, *after_head = layer.kernels
    (by, count), axis = configuration, configuration.axis
    output = _with(layer.shape, axis, shard_range(layer.shape[axis], count, 0)[1])
    if by == "filter":
        own = replace(head, filters=output[1])
    elif axis > 1 and head.op in WINDOWED:
        # The kernel runs on whole strides, with its own padding, and the rows that this adds are cut off.
        starts, stops = _rows_read(head, axis, count).T
        rows = int((stops - starts + starts % head.stride[axis - 2]).max())
        own = replace(
            head, shape=_with(head.shape, axis, max(rows, head.reach(axis) - 2 * head.padding[axis - 2]))
        )
        after_head += [Kernel("copy", layer.shape, head.dtype)] if head.padding[axis - 2] else []
    else:
        own = replace(head, shape=_with(head.shape, axis, shard_range(head.shape[axis], count, 0)[1]))
    return [Shard(own, head), *(Shard(replace(kernel, shape=output), kernel) for kernel in after_head)]


def _rows_read(head: Kernel, axis: int, count: int) -> np.ndarray:
    """Device × (start, stop) in the input, halo included."""
    made = np.array([shard_range(head.output_shape[axis], count, index) for index in range(count)])
    reached = (made - [0, 1]) * head.stride[axis - 2] - head.padding[axis - 2] + [0, head.reach(axis)]
    return reached.clip(0, head.shape[axis]) * (made[:, 1:] > made[:, :1])


def held_boxes(shape: tuple[int, ...], configuration: Configuration) -> np.ndarray:
    """Device × axis × (start, stop), as shares of each axis, so that a flattened tensor compares too."""
    boxes = np.tile([0.0, 1.0], (configuration.devices, 4, 1))
    size = shape[configuration.axis]
    ranges = [shard_range(size, configuration.devices, index) for index in range(configuration.devices)]
    boxes[:, configuration.axis] = np.array(ranges) / size
    return boxes


def needed_boxes(head: Kernel | None, shape: tuple[int, ...], configuration: Configuration) -> np.ndarray:
    """Returns what each device needs of an input of a layer with that head, as `held_boxes` does."""
    axis = configuration.axis
    boxes = held_boxes(shape, configuration)
    if configuration.by == "filter":
        boxes[:, axis] = 0, 1
    elif head is not None and axis > 1 and head.op in WINDOWED:
        boxes[:, axis] = _rows_read(head, axis, configuration.devices) / shape[axis]
    return boxes


def output_bytes(layer: SplittableLayer) -> int:
    return prod(layer.shape) * layer.inputs[0].itemsize
