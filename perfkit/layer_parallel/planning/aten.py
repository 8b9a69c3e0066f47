"""Which ATen ops begin a layer (its head) or keep its layout, and the kernel that each stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from perfkit.formats.graph import Op, Operand
from perfkit.formats.kernel import Kernel, Pair

_HEADS = {"convolution": "conv", "addmm": "linear", "mm": "linear", "cat": "cat"}
_POOLS = {"max_pool2d_with_indices": "max_pool", "max_pool2d": "max_pool", "avg_pool2d": "avg_pool"}
_POOLS["_adaptive_avg_pool2d"] = "adaptive_pool"
_GLOBAL_POOL = [None, [-1, -2], 1]  # Adaptive pooling to one pixel is traced as this mean.
_ACTIVATIONS = "relu gelu silu sigmoid tanh leaky_relu hardtanh elu hardswish hardsigmoid mish softplus"
ACTIVATIONS = frozenset(_ACTIVATIONS.split())
_ARITHMETIC = frozenset(
    ("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "clamp", "clone", "_to_copy")
)
_DROPOUTS = ("bernoulli_", "native_dropout")


def head_kind(op: Op) -> str | None:
    """Returns the kind of layer that this op can begin, or None."""
    if op.name in _POOLS or (op.name == "mean" and op.settings == _GLOBAL_POOL):
        return "pool"
    if op.name in ("add", "add_") and len(op.operands) == 2:
        first, second = op.operands
        return "add" if first.shape == second.shape and len(first.shape) > 1 else None
    return _HEADS.get(op.name)


def is_batch_norm(op: Op) -> bool:
    return op.name in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


def takes_batch_statistics(op: Op) -> bool:
    return is_batch_norm(op) and bool(_setting(op, 5))


def layout_preserving_kernel(op: Op, shape: tuple[int, ...], operand: Operand) -> Kernel | None:
    """Returns the kernel of an op that runs on any shard just as on the whole, or None."""
    plain_name = op.name.removesuffix("_")
    kernel = Kernel(op.name, shape, operand.dtype, input_gradient=operand.needs_gradient)
    if is_batch_norm(op):
        trains = any(other.needs_gradient for other in op.operands if other is not operand)
        statistics = takes_batch_statistics(op)
        return replace(kernel, op="batch_norm", weight_gradient=trains, batch_statistics=statistics)
    if op.name in _DROPOUTS:
        return Kernel("dropout", shape, operand.dtype)
    if plain_name in ACTIVATIONS:
        return kernel
    return replace(kernel, op="scale") if plain_name in _ARITHMETIC else None


def head(
    op: Op, kind: str, shape: tuple[int, ...], output: tuple[int, ...], operand: Operand
) -> Kernel | None:
    """Returns the kernel of a layer's first op, or None if this call of it cannot be split."""
    kernel = Kernel(kind, shape, operand.dtype, input_gradient=operand.needs_gradient)
    if not operand.dtype.startswith(("float", "bfloat")):
        return None
    if kind == "add":
        return Kernel(op.name, shape, operand.dtype)
    if kind == "cat":
        along_channels = _setting(op, 1, 0) in (1, 1 - len(shape))
        return replace(kernel, shape=output, groups=len(op.operands)) if along_channels else None
    if kind == "pool":
        return _pool(op, kernel, output) if len(shape) == 4 else None
    position = 1 if op.name == "addmm" else 0
    if op.operands[position] is not operand or len(shape) != (4 if kind == "conv" else 2):
        return None
    weight = op.operands[position + 1]
    kernel = replace(
        kernel, filters=output[1], bias=len(op.operands) > 2, weight_gradient=weight.needs_gradient
    )
    if kind == "linear":
        return kernel
    if _setting(op, 6):  # transposed
        return None
    stride, padding, dilation = (_pair(_setting(op, at)) for at in (3, 4, 5))
    window, groups = _pair(weight.shape[2:]), _setting(op, 8)
    return replace(kernel, window=window, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _pool(op: Op, kernel: Kernel, output: tuple[int, ...]) -> Kernel:
    name = _POOLS.get(op.name, "adaptive_pool")
    if name == "adaptive_pool":
        return replace(kernel, op=name, window=_pair(output[2:]))
    window = _pair(_setting(op, 1))
    dilation = _pair(_setting(op, 4, 1) if name == "max_pool" else 1)
    stride, padding = _pair(_setting(op, 2) or window), _pair(_setting(op, 3, 0))
    return replace(kernel, op=name, window=window, stride=stride, padding=padding, dilation=dilation)


def _setting(op: Op, position: int, default: Any = None) -> Any:
    """Returns an argument of the op. Torch leaves out the last ones when they have their defaults."""
    return op.settings[position] if position < len(op.settings) else default


def _pair(sides: Any) -> Pair:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])
