"""The rules for ops that take a split: each fetches what its box of the output needs, and runs plainly.

A rule returns None to have its op run data parallel. DTensor's own convolution is not used, because it
gives half-sized outputs for filter splits and padded spatial ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.formats.parallel_plan import LayerKey, Split
from perfkit.layer_parallel.runtime.choices import can_split
from perfkit.layer_parallel.runtime.exchange import exchange, idle
from perfkit.layer_parallel.runtime.layouts import (
    Partition,
    Shape,
    Span,
    Window,
    layout_for,
    layout_of,
    slab,
    volume,
)
from perfkit.layer_parallel.runtime.split_tensor import ShardedValue
from perfkit.layer_parallel.runtime.step import SplitStep, shape_of, sharded_value_of

Kernel = Callable[..., Tensor]
Sizes = int | Sequence[int]


def _each(sizes: Sizes, count: int) -> tuple[int, ...]:
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * count if len(listed) == 1 else listed


def _windows(
    kernel: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[Window]:
    settings = zip(kernel, *(_each(sizes, len(kernel)) for sizes in (stride, padding, dilation)), strict=True)
    return [Window(gap * (size - 1) + 1, step, pad, bool(ceil)) for size, step, pad, gap in settings]


def _slid(shape: Shape, channels: int, windows: Sequence[Window]) -> Shape:
    return shape[0], channels, *(w.output_size(size) for w, size in zip(windows, shape[2:], strict=True))


def choose(step: SplitStep, key: LayerKey, input: Tensor, dims: int, groups: int = 1) -> Split:
    """Returns the chosen split, or else the one that keeps the input's layout, or else data parallelism."""
    follows = step.split_after(input)
    if groups > 1 and follows.by == "channel":
        follows = follows.model_copy(update={"by": "filter"})
    wishes = step.choices.split_of(key), follows
    return next((s for s in wishes if s is not None and can_split(s, dims, groups)), step.data_parallel_split)


def _run(
    step: SplitStep,
    key: LayerKey,
    source: ShardedValue,
    shape: Shape,
    partition: Partition,
    reads: Callable[[Span], Span],
    kernel: Kernel,
    weights: Sequence[Tensor | None] = (),
    stride: int = 1,
) -> Tensor:
    """Returns this rank's box of the output."""
    outputs = layout_of(shape, source.rows, partition)
    inputs = layout_for(outputs, source.shape, partition.dim, reads)
    local, box = step.read(source, inputs, key), outputs[step.rank]
    if not volume(box):
        return idle(box, _computed_in(local) if weights else local.dtype, local, *weights)
    result, (start, stop) = kernel(local, *weights), box[partition.dim]
    if result.shape[partition.dim] == stop - start:
        return result
    return result.narrow(
        partition.dim, start - inputs[step.rank][partition.dim][0] // stride, stop - start
    ).clone()


def _computed_in(input: Tensor) -> torch.dtype:
    """Returns the dtype of a convolution's or linear layer's output, for a rank that does not run it."""
    kind = input.device.type
    casts = torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else input.dtype


def _summed_over_channels(
    step: SplitStep,
    key: LayerKey,
    source: ShardedValue,
    shape: Shape,
    partition: Partition,
    kernel: Kernel,
    weight: Tensor,
    bias: Any,
) -> Tensor:
    """Runs a channel split: each rank computes a partial sum of every output, and they reduce-scatter."""
    per_channel = math.prod(source.shape[2:]) if len(shape) == 2 else 1  # of an input that was flattened
    shares = layout_of((source.shape[0], source.shape[1] * per_channel), source.rows, partition)
    inputs = layout_for(shares, source.shape, 1, lambda s: (s[0] // per_channel, -(-s[1] // per_channel)))
    partial = layout_for(shares, shape, 1, lambda _: (0, shape[1]))
    local, (start, stop) = step.read(source, inputs, key), shares[step.rank][1]
    if not volume(shares[step.rank]):
        part = idle(slab(shape, 1, None), _computed_in(local), local, weight)
    elif len(shape) == 2:
        part = kernel(local.flatten(1).narrow(1, start % per_channel, stop - start), weight, None)
    else:
        part = kernel(local, weight, None)
    outputs = layout_of(shape, source.rows, partition)
    result = exchange(step.group, part, partial, outputs)
    if bias is None:
        return result
    own = bias[slice(*outputs[step.rank][1])].to(result.dtype)
    return result + own.view(-1, *[1] * (len(shape) - 2))


def _weighted(
    step: SplitStep,
    key: LayerKey,
    split: Split,
    source: ShardedValue,
    shape: Shape,
    kernel: Kernel,
    weights: tuple[Tensor, Tensor | None],
    windows: Sequence[Window] = (),
    groups: int = 1,
) -> Tensor:
    partition, weight, bias = Partition.of_output(split), step.weights.part_of(weights[0], split), weights[1]
    step.ran[key] = split
    if split.by == "channel":
        return _summed_over_channels(step, key, source, shape, partition, kernel, weight, bias)
    if split.by == "filter" and bias is not None:
        bias = bias[slice(*layout_of(shape, source.rows, partition)[step.rank][1])]

    def reads(span: Span) -> Span:
        if partition.dim > 1:
            return windows[partition.dim - 2].reads(span, source.shape[partition.dim])
        if partition.dim == 1 and groups > 1:
            return span[0] * source.shape[1] // shape[1], span[1] * source.shape[1] // shape[1]
        return (0, source.shape[1]) if partition.dim == 1 else span

    stride = windows[partition.dim - 2].stride if partition.dim > 1 else 1
    return _run(step, key, source, shape, partition, reads, kernel, (weight, bias), stride)


def _is_weight(*tensors: Any) -> bool:
    """Whether all are parameters. A computed tensor might differ between ranks, or be an activation."""
    return all(tensor is None or isinstance(tensor, torch.nn.Parameter) for tensor in tensors)


def convolution(
    step: SplitStep,
    func: Kernel,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    key, (filters, channels, *kernel) = step.key_of("conv"), weight.shape
    dims, step.ran[key] = len(kernel) + 2, step.data_parallel_split
    split = step.weights.split_of(weight) or choose(step, key, input, dims, groups)
    if split == step.data_parallel_split or not _is_weight(weight, bias) or len(shape_of(input)) != dims:
        return None
    if isinstance(padding, str):
        margins = [(padding == "same") * (w.extent - 1) for w in _windows(kernel, 1, 0, dilation, False)]
        if any(margin % 2 for margin in margins):
            return None
        padding = [margin // 2 for margin in margins]
    source, windows = step.operand(input, key), _windows(kernel, stride, padding, dilation, False)
    if source is None or source.shape[1] != channels * groups:
        return None
    shape = _slid(source.shape, filters, windows)
    own_groups = groups // split.devices if split.by == "filter" and groups > 1 else groups
    if min(shape) < 1:
        return None

    def convolve(local: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return func(local, weight, bias, stride, padding, dilation, own_groups)

    local = _weighted(step, key, split, source, shape, convolve, (weight, bias), windows, groups)
    return step.result(local, shape, source.rows, Partition.of_output(split), key[0])


def linear(
    step: SplitStep, func: Kernel, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    key, (*leading, features) = step.key_of("linear"), shape_of(input)
    step.ran[key] = step.data_parallel_split
    split = step.weights.split_of(weight) or choose(step, key, input, 2)
    if split == step.data_parallel_split or not _is_weight(weight, bias) or weight.shape[1:] != (features,):
        return None
    if (source := step.operand(input, key, as_rows=True)) is None:
        return None
    shape = source.shape[0], weight.shape[0]

    def multiply(local: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return func(local.flatten(1), weight, bias)

    local = _weighted(step, key, split, source, shape, multiply, (weight, bias))
    return step.result(local, shape, source.rows, Partition.of_output(split), key[0], (*leading, shape[1]))


def pooling(step: SplitStep, func: Kernel, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    key = step.key_of("pool")
    split, step.ran[key] = choose(step, key, input, 4), step.data_parallel_split
    if (
        split == step.data_parallel_split
        or len(shape_of(input)) != 4
        or (source := step.operand(input, key)) is None
    ):
        return None
    partition, windows = Partition.of_output(split), _POOLINGS[func](*args, **kwargs)
    if windows:
        shape = _slid(source.shape, source.shape[1], windows)
    else:
        shape = (*source.shape[:2], *func(torch.zeros(1, 1, *source.shape[2:]), *args, **kwargs).shape[2:])
    if min(shape) < 1:
        return None

    def reads(span: Span) -> Span:
        if partition.dim < 2:
            return span
        size = source.shape[partition.dim]
        return windows[partition.dim - 2].reads(span, size) if windows else (0, size)

    stride = windows[partition.dim - 2].stride if windows and partition.dim > 1 else 1
    local = _run(step, key, source, shape, partition, reads, lambda x: func(x, *args, **kwargs), (), stride)
    step.ran[key] = split
    return step.result(local, shape, source.rows, partition, key[0])


def _max_windows(
    kernel_size: Sizes,
    stride: Any = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> list[Window]:
    return _windows(_each(kernel_size, 2), stride or kernel_size, padding, dilation, ceil_mode)


def _average_windows(
    kernel_size: Sizes, stride: Any = None, padding: Sizes = 0, ceil_mode: bool = False, *_: Any, **__: Any
) -> list[Window]:
    return _max_windows(kernel_size, stride, padding, 1, ceil_mode)


def _no_windows(*_: Any, **__: Any) -> list[Window]:
    return []


def concatenation(
    step: SplitStep, func: Kernel, tensors: Sequence[Tensor], dim: int = 0, **rest: Any
) -> Tensor | None:
    shapes = [shape_of(tensor) for tensor in tensors]
    if rest or not shapes or len(shapes[0]) < 2 or dim % len(shapes[0]) != 1:
        return None
    key = step.key_of("cat")
    split = choose(step, key, next(filter(sharded_value_of, tensors), tensors[0]), len(shapes[0]))
    partition, step.ran[key] = Partition.of_output(split), step.data_parallel_split
    if (
        partition == step.data_parallel
        or partition.dim == 1
        or len({(shape[0], *shape[2:]) for shape in shapes}) > 1
    ):
        return None
    sources = [source for tensor in tensors if (source := step.operand(tensor, key))]
    if len(sources) < len(tensors):
        return None
    first, step.ran[key] = sources[0], split
    local = func([step.read(source, source.layout_under(partition), key) for source in sources], 1)
    shape = first.shape[0], sum(source.shape[1] for source in sources), *first.shape[2:]
    return step.result(local, shape, first.rows, partition, key[0])


_POOLINGS: dict[Any, Callable[..., list[Window]]] = {
    F.max_pool2d: _max_windows,
    torch.max_pool2d: _max_windows,
    F.avg_pool2d: _average_windows,
    F.adaptive_avg_pool2d: _no_windows,
    F.adaptive_max_pool2d: _no_windows,
}
RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], convolution),
    **dict.fromkeys(_POOLINGS, pooling),
    torch.cat: concatenation,
    torch.concat: concatenation,
    F.linear: linear,
}
