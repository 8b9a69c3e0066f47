"""Gives an event an autograd graph of its own, so that a dry run holds one unit's activations at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import no_torch_function, tree_map_only
from perfkit.core.trees import tensors_among
from perfkit.distributed.skeleton import put_together, take_apart


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def enter(tensor: Tensor) -> Tensor:
    """Makes `tensor` need a gradient, which the returned leaf collects. A leaf could not be written to."""
    with no_torch_function(), torch.enable_grad():
        anchor = torch.empty_strided(
            tensor.shape, [0] * tensor.dim(), dtype=tensor.dtype, device=tensor.device, requires_grad=True
        )
        _Enter.apply(tensor.detach_() if tensor.requires_grad else tensor, anchor)
    return anchor


def with_aliases(inputs: Any, aliases: dict[int, Tensor]) -> Any:
    """Replaces tensors by id. A container without one stays the same object, which the callee may fill."""
    if isinstance(inputs, Tensor):
        return aliases.get(id(inputs), inputs)
    if not any(id(tensor) in aliases for tensor in tensors_among([inputs])):
        return inputs
    if type(inputs) in (list, tuple):
        return type(inputs)(with_aliases(item, aliases) for item in inputs)
    if type(inputs) is dict:
        return {key: with_aliases(item, aliases) for key, item in inputs.items()}
    return tree_map_only(Tensor, lambda tensor: aliases.get(id(tensor), tensor), inputs)


def without_graph(
    result: Any,
    operands: list[Tensor],
    aliases: dict[int, Tensor],
    weights: Collection[int],
    note: Callable[[Tensor, bool], None],
) -> Any:
    """Returns new tensor objects, so that one which reaches later code by another way can be told apart.

    `note` gets each of them and each aliased operand, with whether it would need a gradient.
    """
    originals = {id(aliases.get(id(tensor), tensor)): tensor for tensor in operands}
    for tensor in operands:
        if id(tensor) in aliases:
            note(tensor, aliases[id(tensor)].requires_grad)
    kept: list[Any] = []

    def stand_in(item: Any) -> int | None:
        if not isinstance(item, Tensor | nn.Module):
            return None
        if isinstance(item, Tensor) and id(item) not in originals and id(item) not in weights:
            originals[id(item)] = item.detach()
            note(originals[id(item)], item.requires_grad)
        kept.append(originals.get(id(item), item))
        return len(kept) - 1

    try:
        return put_together(take_apart(result, stand_in), kept.__getitem__)
    except Exception:  # Recording it fails too, and says why.
        return result
