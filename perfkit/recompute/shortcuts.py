"""Cheaper ways to an op's exact bits, from something small that its first run left.

Each is compared with the op's real output before it is relied on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.storages import dense
from perfkit.recompute import masks

# A function and its arguments. Its result's storage holds the same bytes as the output's.
Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Shortcut:
    """A way to get one output of an op again that is cheaper than running the op."""

    name: str
    make: Callable[[Sequence[Any], Sequence[Any]], Call | None]  # the op's arguments and outputs
    # Other arguments to try it on too, where a new model's own would hide a difference.
    probe: Callable[[Sequence[Any]], tuple[Any, ...]] | None = None


def _normalise(args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
    x, weight, bias, _, _, training = args[:6]
    layouts = (torch.channels_last, torch.channels_last_3d)
    if not training or not (x.is_contiguous() or any(x.is_contiguous(memory_format=one) for one in layouts)):
        return None
    return _apply_statistics, (x, weight, bias, outputs[1], outputs[2])


def _apply_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    if x.is_cuda:  # The second half of CUDA's own kernel.
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.0)
    if mean.element_size() < 4:  # The kernel works in float32 whatever it stores.
        mean, invstd, bias = mean.float(), invstd.float(), None if bias is None else bias.float()
    scale = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def _uneven_affine(args: Sequence[Any]) -> tuple[Any, ...]:
    """Returns arguments with uneven weights, since 1 and 0 would hide a difference in rounding."""
    x, weight, bias, _, _, *rest = args

    def uneven(like: Tensor | None) -> Tensor | None:
        return None if like is None else torch.linspace(0.37, 1.91, like.numel()).to(like)

    return x, uneven(weight), uneven(bias), None, None, *rest


def _pick_maxima(args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
    x = args[0]
    if x.dim() != 4 or x.stride(2) != x.size(3) * x.stride(3):
        return None
    return _gather_planes, (x, outputs[1])


def _gather_planes(x: Tensor, indices: Tensor) -> Tensor:
    out = torch.empty_like(indices, dtype=x.dtype)
    torch.gather(x.flatten(2), 2, indices.flatten(2), out=out.flatten(2))
    return out


def _narrow_indices(args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
    plane = args[0].size(-2) * args[0].size(-1)
    if plane > 2**31:
        return None
    return Tensor.long, (outputs[1].to(torch.int16 if plane <= 2**15 else torch.int32),)


def _one_bit(output: int, is_drawn: bool) -> Shortcut:
    def make(args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
        mask = dense(outputs[output])
        if mask is None or not mask.nbytes or mask.nbytes != mask.untyped_storage().nbytes():
            return None
        if mask.is_cpu:
            return masks.pack_on_host(mask)
        return masks.pack_with_ops(mask) if is_drawn else None

    return Shortcut("one bit an element", make)


def _apply_dropout(args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
    x, p, training = args
    if training is False or not 0 < p < 1:
        return None
    # CUDA's kernel rounds the probability to float32 before it divides.
    kept = float(np.float32(1 - p)) if x.is_cuda and x.dtype is not torch.float64 else 1 - p
    # Dropout's backward kernel is its forward without the draw: input * mask * scale.
    return torch.ops.aten.native_dropout_backward.default, (x, outputs[1], 1 / kept)


_STATISTICS = Shortcut("saved statistics", _normalise, _uneven_affine)
SHORTCUTS: dict[str, dict[int, Shortcut]] = {
    "native_batch_norm": {0: _STATISTICS},
    "cudnn_batch_norm": {0: _STATISTICS},
    "bernoulli": {0: _one_bit(0, is_drawn=True)},
    "bernoulli_": {0: _one_bit(0, is_drawn=True)},
    "div_": {0: _one_bit(0, is_drawn=False)},  # The CPU's dropout scales its mask.
    "native_dropout": {
        0: Shortcut("saved mask", _apply_dropout),
        1: _one_bit(1, is_drawn=True),
    },
    "max_pool2d_with_indices": {
        0: Shortcut("gather by saved indices", _pick_maxima),
        1: Shortcut("narrow integers", _narrow_indices),
    },
}
