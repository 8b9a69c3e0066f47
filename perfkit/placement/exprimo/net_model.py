"""An Exprimo net as a torch model, with one submodule a layer."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn

from perfkit.placement.exprimo.net import Activation, LayerSpec, Net
from perfkit.placement.exprimo.net_costs import Shape, costs_of, padding, stride, window

_CHANNELS_FIRST = (0, 3, 1, 2)  # for each of torch's dimensions, the net's
_ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}


class _Sum(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return functools.reduce(torch.add, inputs)


class _Join(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.dim)


class NetModel(nn.Module):
    """A torch model built from a net. `layers.N` is the Nth layer to run, and `forward` returns a loss."""

    def __init__(self, net: Net, batch_size: int) -> None:
        super().__init__()
        self.order = net.in_order()
        self.shapes = {name: cost.shape for name, cost in costs_of(net, self.order, batch_size).items()}
        self._last_readers = {parent: layer.name for layer in self.order for parent in layer.parents}
        self.layers = nn.ModuleList(
            _module(layer.spec, self.shapes[layer.parents[0] if layer.parents else layer.name])
            for layer in self.order
        )

    def random_batch(self) -> dict[str, Tensor]:
        shapes = {layer.name: self.shapes[layer.name] for layer in self.order if not layer.parents}
        return {
            name: torch.randn([shape[at] for at in _CHANNELS_FIRST] if len(shape) == 4 else shape)
            for name, shape in shapes.items()
        }

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        outputs: dict[str, Tensor] = {}
        for layer, module in zip(self.order, self.layers, strict=True):
            outputs[layer.name] = module(*([outputs[at] for at in layer.parents] or [batch[layer.name]]))
            for parent in {at for at in layer.parents if self._last_readers[at] == layer.name}:
                del outputs[parent]
        # What is left are the net's ends. With a softmax, this is cross-entropy against even labels.
        return functools.reduce(torch.add, [output.abs().mean() for output in outputs.values()])


def _module(spec: LayerSpec, shape: Shape) -> nn.Module:
    """Returns the torch module for a layer. `shape` is its first parent's, in NHWC."""
    if spec.type == "Input":
        return nn.Identity()
    if spec.type == "Elementwise":
        return _Sum()
    if spec.type == "Concatenate":
        dim = (spec.dim or 0) % len(shape)
        return _Join(_CHANNELS_FIRST.index(dim) if len(shape) == 4 else dim)
    if spec.type == "Dropout":
        return nn.Dropout(1 - spec.dropout_keep_prob)
    if spec.type == "Softmax":
        return nn.Sequential(nn.Flatten(), nn.LogSoftmax(1))
    if spec.type == "InnerProduct":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape[1:]), spec.num_outputs or 1))
    return nn.Sequential(*_sliding(spec, shape))


def _sliding(spec: LayerSpec, shape: Shape) -> list[nn.Module]:
    (height, width), (down, across), (tall, wide) = window(spec), stride(spec), padding(spec, shape)
    parts: list[nn.Module] = []
    if tall % 2 or wide % 2:  # torch's layers pad both sides alike.
        sides = wide // 2, wide - wide // 2, tall // 2, tall - tall // 2
        parts.append(nn.ConstantPad2d(sides, -math.inf if spec.type == "Pooling" else 0.0))
        tall = wide = 0
    geometry = (height, width), (down, across), (tall // 2, wide // 2)
    if spec.filter is None or spec.type != "Convolution":
        return [*parts, (nn.MaxPool2d if spec.type == "Pooling" else nn.AvgPool2d)(*geometry)]
    parts.append(nn.Conv2d(shape[3], spec.filter[3], *geometry))
    if spec.normalizer_fn:
        parts.append(nn.BatchNorm2d(spec.filter[3]))
    if spec.activation_fn:
        parts.append(_ACTIVATIONS[spec.activation_fn]())
    return parts
