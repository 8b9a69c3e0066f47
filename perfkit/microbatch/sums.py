"""Reductions over the samples, whose value on the whole batch follows from those on its micro-batches."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from perfkit.microbatch.events import OpCall
from perfkit.microbatch.rules import Kind, Label, Sum

_OVER_TARGETS = ("cross_entropy", "nll_loss")


def possible_sum(call: OpCall, labels: Sequence[Label]) -> Sum | None:
    """Returns what the op would be if it reduced over the samples, going by its name."""
    name, reduction = call.name, call.kwargs.get("reduction", "mean")
    if name in ("sum", "mean"):
        return Sum.TOTAL if name == "sum" else Sum.MEAN_OF_ROWS
    if not (name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"):
        return None
    if call.kwargs.get("size_average") is not None or call.kwargs.get("reduce") is not None:
        return None
    if reduction == "sum":
        return Sum.TOTAL
    if name in _OVER_TARGETS and len(call.args) == 2 and not call.args[1].is_floating_point():
        return Sum.MEAN_OF_TARGETS if all(label is Kind.INPUT for label in labels[1:]) else None
    return Sum.MEAN_OF_ROWS


def as_total(call: OpCall) -> OpCall:
    """Returns a cross-entropy that does not divide, so that a micro-batch with no targets adds nothing."""
    return call._replace(kwargs=call.kwargs | {"reduction": "sum"})


def target_weight(call: OpCall) -> Tensor:
    """Returns what a cross-entropy's mean divides by."""
    target, weight = call.args[1], call.kwargs.get("weight")
    counts = target != call.kwargs.get("ignore_index", -100)
    return counts.sum() if weight is None else (weight[target.long() * counts] * counts).sum()


def rows_in(call: OpCall, labels: Sequence[Label]) -> int:
    pairs = zip(call.operands, labels, strict=True)
    return next(tensor.size(label) for tensor, label in pairs if isinstance(label, int))


def add_up(parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Returns the parts' sum, each times its count, in single precision or more."""
    dtype = parts[0].dtype
    dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    terms = (part.to(dtype) * count for part, count in zip(parts, counts, strict=True) if count)
    return sum(terms, torch.zeros_like(parts[0], dtype=dtype))
