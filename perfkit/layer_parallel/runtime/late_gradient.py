"""Gives a rank work to do while BatchNorm's backward waits for the other ranks.

No later part of backward needs a convolution's weight gradient. So that gets an autograd node of its own,
whose turn comes between the two halves of the BatchNorm before it:

    input gradient -> ReLU -> BatchNorm sends its sums -> weight gradient -> BatchNorm receives them

CPU ranks drift apart within each layer, and would otherwise wait that out at every BatchNorm.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit._torch.autograd import in_func_transform, next_node_number, set_node_number
from perfkit.layer_parallel.runtime.layouts import Shape


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


def _gradient_of(operand: int, ctx: Any, gradient: Tensor) -> Tensor:
    (input, weight), (*sliding, groups) = ctx.saved_tensors, ctx.geometry
    wanted = [at == operand for at in range(3)]
    return torch.ops.aten.convolution_backward(
        gradient, input, weight, None, *sliding, False, [0], groups, wanted
    )[operand]


class _OfWeight(torch.autograd.Function):
    """Its output only has the convolution's shape. In a list, the input is no edge of the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, input: list[Tensor], shape: Shape, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(*input, weight)
        ctx.geometry = geometry
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient_of(1, ctx, gradient), None, None, None


class _OfInput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        stand_in: Tensor,
        weight: list[Tensor],
        geometry: Geometry,
    ) -> Tensor:
        ctx.save_for_backward(input, *weight)
        ctx.geometry = geometry
        *sliding, groups = geometry
        return torch.ops.aten.convolution(input, *weight, bias, *sliding, False, [0], groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = gradient.sum([0, *range(2, gradient.dim())]) if ctx.needs_input_grad[1] else None
        return _gradient_of(0, ctx, gradient), of_bias, gradient, None, None


def reserve_turn() -> int:
    """Autograd runs the ready node with the highest number. No node gets this one by itself."""
    turn = next_node_number()
    torch.empty(0, device="cpu", requires_grad=True).clone()
    return turn


def can_wait(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A GPU's host has no time to spare for more nodes."""
    return (
        type(input) is Tensor
        and type(weight) is torch.nn.Parameter
        and (bias is None or type(bias) is torch.nn.Parameter)
        and input.is_cpu
        and input.is_floating_point()
        and input.numel() > 0
        and input.dim() == weight.dim()
        and input.requires_grad
        and weight.requires_grad
        and not torch.is_autocast_enabled("cpu")
        and not in_func_transform()
    )


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry, turn: int
) -> Tensor:
    stand_in = _OfWeight.apply(weight, [input], shape, geometry)
    set_node_number(stand_in.grad_fn, turn)
    return _OfInput.apply(input, bias, stand_in, [weight], geometry)
