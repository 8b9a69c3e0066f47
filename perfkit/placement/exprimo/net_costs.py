"""The shapes, arithmetic and memory traffic of a net's layers.

This is Paleo's model (Qi, Sparks and Talwalkar, 2017) as Exprimo uses it, so that scores can be
compared with Exprimo's: a convolution is one matrix product, backward covers only the input's
gradient, and adding, joining, softmax, bias and activation are free.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from perfkit.errors import PerfkitError
from perfkit.placement.exprimo.net import LayerSpec, Net, NetLayer

FLOAT_BYTES = 4
_MOST_ELEMENTS = 2**44  # Sums of such sizes still fit in 64 bits.
Shape = tuple[int, ...]
Work = tuple[float, float, float, float]  # FLOPs, then the elements of input, weights and output
_FREE: Work = (0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class NetLayerCost:
    """One layer's output shape, number of weights, and work in forward and backward."""

    shape: Shape
    weights: int = 0  # elements
    forward: Work = _FREE
    backward: Work = _FREE


def costs_of(net: Net, order: list[NetLayer], batch_size: int) -> dict[str, NetLayerCost]:
    costs: dict[str, NetLayerCost] = {}
    for layer in order:
        inputs = [costs[parent].shape for parent in layer.parents]
        reads_data = any(net.layers[parent].spec.type == "Input" for parent in layer.parents)
        try:
            cost = costs[layer.name] = _cost(layer.spec, inputs, batch_size, reads_data)
            if max(prod(cost.shape), cost.weights) > _MOST_ELEMENTS:
                raise ValueError(f"it has more than the limit of {_MOST_ELEMENTS:,} elements")
        except ValueError as error:
            raise PerfkitError(f"{net.source}: layer {layer.name!r}: {error}. Correct that layer.") from None
    return costs


def _cost(spec: LayerSpec, inputs: list[Shape], batch_size: int, reads_data: bool) -> NetLayerCost:
    if spec.tensor and spec.type == "Input":
        return NetLayerCost((batch_size, *spec.tensor[1:]))
    if spec.type == "Concatenate":
        return NetLayerCost(_joined(inputs, spec.dim or 0))
    if spec.type == "Elementwise":
        if len(set(inputs)) > 1:
            raise ValueError(f"its parents' shapes differ: {', '.join(map(str, inputs))}")
        return NetLayerCost(inputs[0])
    if len(inputs) > 1:
        raise ValueError(f"a {spec.type} takes one parent, not {len(inputs)}")
    shape, size, features = inputs[0], prod(inputs[0]), prod(inputs[0][1:])
    if spec.type == "Softmax":
        if spec.num_classes not in (None, features):
            raise ValueError(f"num_classes is {spec.num_classes}, and its parent gives {features}")
        return NetLayerCost((batch_size, features))
    if spec.type == "Dropout":
        return NetLayerCost(shape, 0, (size, size, 0, size), (size, size, 0, size))
    if spec.num_outputs and spec.type == "InnerProduct":
        weights, outputs = features * spec.num_outputs, batch_size * spec.num_outputs
        flops = 2 * size * spec.num_outputs
        forward, backward = (flops, size, weights, outputs), (flops, outputs, weights, size)
        return NetLayerCost((batch_size, spec.num_outputs), weights + spec.num_outputs, forward, backward)
    if len(shape) != 4:
        raise ValueError(
            f"a {spec.type} takes batch, height, width and channels, and its parent gives {shape}"
        )
    if spec.type == "Convolution":
        return _convolution(spec, shape, reads_data)
    output = (batch_size, *(_slide(spec, shape, axis)[0] for axis in (0, 1)), shape[3])
    work = (2 * prod(window(spec)) * prod(output), size, 0, prod(output))
    return NetLayerCost(output, 0, work, work)


def _joined(inputs: list[Shape], dim: int) -> Shape:
    if not -len(inputs[0]) <= dim < len(inputs[0]) or dim % len(inputs[0]) == 0:
        raise ValueError(f"dim is {dim}, and should be from 1 to {len(inputs[0]) - 1}")
    dim %= len(inputs[0])
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in inputs}) > 1:
        raise ValueError(f"its parents' shapes differ outside dim {dim}: {', '.join(map(str, inputs))}")
    return (*inputs[0][:dim], sum(shape[dim] for shape in inputs), *inputs[0][dim + 1 :])


def window(spec: LayerSpec) -> list[int]:
    """Returns the height and width of a convolution's or pooling layer's window."""
    return (spec.filter or [])[:2] if spec.type == "Convolution" else (spec.ksize or [])[1:3]


def stride(spec: LayerSpec) -> list[int]:
    return (spec.strides or [])[1:3]


def padding(spec: LayerSpec, shape: Shape) -> list[int]:
    """Returns the total padding of the height and of the width."""
    return [max(0, _slide(spec, shape, axis)[1]) for axis in (0, 1)]


def _slide(spec: LayerSpec, shape: Shape, axis: int) -> tuple[int, int]:
    """Returns the output's height or width, and the padding, which is negative if some input is unused."""
    length, size, step = shape[1 + axis], window(spec)[axis], stride(spec)[axis]
    if spec.padding == "SAME":
        output = -(-length // step)
        return output, (output - 1) * step + size - length
    if size > length:
        raise ValueError(f"its window of {window(spec)} is larger than its input of {list(shape[1:3])}")
    return (length - size) // step + 1, 0


def _convolution(spec: LayerSpec, shape: Shape, reads_data: bool) -> NetLayerCost:
    channels_in, channels_out = (spec.filter or [])[2:]
    if channels_in not in (-1, shape[3]):
        raise ValueError(f"its filter takes {channels_in} channels, and its parent gives {shape[3]}")
    slides = [_slide(spec, shape, axis) for axis in (0, 1)]
    output = (shape[0], slides[0][0], slides[1][0], channels_out)
    weights = prod(window(spec)) * shape[3] * channels_out
    padded = [max(1, shape[1 + axis] + added // 2 * 2) for axis, (_, added) in enumerate(slides)]
    forward = (2 * weights * prod(output[:3]), shape[0] * prod(padded) * shape[3], weights, prod(output))
    if reads_data:
        return NetLayerCost(output, weights + channels_out, forward)

    # Backward convolves the output's gradient, spread out by the stride and padded to the input's size.
    spread, padded = [], []
    for axis, (length, added) in enumerate(slides):
        size, stretch = window(spec)[axis], (length - 1) * stride(spec)[axis] + 1
        before = size - 1 - added // 2
        after = shape[1 + axis] + size - 1 - stretch - before
        spread.append(stretch + (abs(before - after) == 1))
        padded.append(max(1, spread[-1] + 2 * min(before, after)))
    spreading = 2 * prod(output) if prod(spread) > output[1] * output[2] else 0
    flops = 2 * weights * prod(shape[:3]) + spreading
    backward = (flops, shape[0] * prod(padded) * channels_out, weights, prod(shape))
    return NetLayerCost(output, weights + channels_out, forward, backward)
