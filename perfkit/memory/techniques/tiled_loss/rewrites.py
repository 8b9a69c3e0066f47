"""Rewrites calls on deferred logits whose own backward would fill a tensor of their size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from perfkit.memory.techniques.tiled_loss.contents import Tiling
from perfkit.memory.techniques.tiled_loss.rules import Formula

_NO_TARGET = -(2**31)


class DoesNotApply(Exception):
    """The call is not of the form that a rewrite covers."""


def rewritten(name: str, formula: Formula, tiling: Tiling, args: Any, kwargs: Any) -> Tensor:
    tensor = args[0]
    if not tensor.requires_grad or formula.layout.axis != tensor.dim() - 1:
        raise DoesNotApply
    return BY_NAME[name](tiling, *args, **kwargs)


def _gather(tiling: Tiling, tensor: Tensor, dim: Any = None, index: Any = None, **others: Any) -> Tensor:
    """Takes one value of each row, as a negated `nll_loss` does to the same bits."""
    is_along_rows = dim in (-1, tensor.dim() - 1) and not others and isinstance(index, Tensor)
    if not is_along_rows or index.dtype is not torch.int64 or index.shape != (*tensor.shape[:-1], 1):
        raise DoesNotApply
    rows = tensor.reshape(-1, tensor.size(-1))
    return -nll_loss(rows, index.reshape(-1), reduction="none", ignore_index=_NO_TARGET).view(index.shape)


def _take_along_dim(tiling: Tiling, tensor: Tensor, indices: Any, dim: Any = None, **others: Any) -> Tensor:
    return _gather(tiling, tensor, dim, _from_the_start(indices, tensor), **others)


def _pairs(tiling: Tiling, tensor: Tensor, index: Any) -> Tensor:
    """`tensor[rows, columns]`."""
    is_pair = type(index) is tuple and len(index) == tensor.dim() == 2
    if not is_pair or not all(type(part) is Tensor and part.dtype is torch.int64 for part in index):
        raise DoesNotApply
    rows, columns = index
    if rows.dim() != 1 or rows.shape != columns.shape:
        raise DoesNotApply
    columns = _from_the_start(columns.to(tensor.device), tensor)
    return _gather(tiling, tensor[rows], 1, columns[:, None])[:, 0]


def _from_the_start(columns: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(columns < 0, columns + tensor.size(-1), columns)


def _mean(tiling: Tiling, tensor: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor:
    if dim not in (None, -1, tensor.dim() - 1) or others or tensor.dtype.itemsize < 4 or tiling.exact:
        raise DoesNotApply
    return tensor.sum() / tensor.numel() if dim is None else tensor.sum(-1, keepdim) / tensor.size(-1)


BY_NAME: dict[str, Callable[..., Tensor]] = {
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "__getitem__": _pairs,
    "mean": _mean,
}
