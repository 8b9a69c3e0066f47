"""Moves a tensor from one layout to another, in one collective among the ranks that take part.

Each rank sends each other the overlap of what it has with what that one wants, and what arrives for
one place is added up. That covers gathers, halos and the sum of partial results, and makes the
gradient the same move with the two layouts swapped.

Ranks that hold nothing still get an autograd node, so all run backward's collectives in one order.
"""

from __future__ import annotations

import functools
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit._torch.distributed import begin_all_to_all, wait_for
from perfkit.distributed.group import Group
from perfkit.layer_parallel.runtime.layouts import CACHE_SIZE, Box, Layout, Shape, extents, overlap, volume


class _Piece(NamedTuple):
    where: tuple[slice, ...]
    shape: Shape
    size: int


class _Route(NamedTuple):
    """What one rank sends, receives and keeps in a move."""

    members: tuple[int, ...]
    sent: list[_Piece]  # for each member; nothing goes to the rank itself
    received: list[_Piece]
    kept: tuple[_Piece, _Piece]  # in the source, and in the target
    shape: Shape
    tiles: bool  # The pieces cover the target exactly once.


def _piece(box: Box, within: Box) -> _Piece:
    where = tuple(slice(start - at, stop - at) for (start, stop), (at, _) in zip(box, within, strict=True))
    return _Piece(where, extents(box), volume(box))


@functools.lru_cache(CACHE_SIZE)
def _route(source: Layout, target: Layout, rank: int) -> _Route:
    ranks, nothing = range(len(source)), _Piece((), (0,), 0)
    pairs = [(a, b) for a in ranks for b in ranks if a != b and volume(overlap(source[a], target[b]))]
    members = tuple(sorted({member for pair in pairs for member in pair}))
    has, wants = source[rank], target[rank]
    arriving = [box for box in (overlap(theirs, wants) for theirs in source) if volume(box)]
    apart = not any(volume(overlap(one, other)) for one, other in combinations(arriving, 2))
    return _Route(
        members,
        [nothing if other == rank else _piece(overlap(has, target[other]), has) for other in members],
        [nothing if other == rank else _piece(overlap(source[other], wants), wants) for other in members],
        (_piece(overlap(has, wants), has), _piece(overlap(has, wants), wants)),
        extents(wants),
        apart and sum(map(volume, arriving)) == volume(wants),
    )


def _move(group: Group, local: Tensor, source: Layout, target: Layout) -> Tensor:
    route = _route(source, target, group.rank)
    members = group.form_group(route.members, "activations") if route.members else None
    arrivals = [(route.kept[1], local[route.kept[0].where])] if route.kept[0].size else []
    if group.rank in route.members:
        sent, received = [piece.size for piece in route.sent], [piece.size for piece in route.received]
        outgoing = local.new_empty(sum(sent))
        for piece, part in zip(route.sent, outgoing.split_with_sizes(sent), strict=True):
            if piece.size:
                part.view(piece.shape).copy_(local[piece.where])
        incoming = wait_for(begin_all_to_all(outgoing, sent, received, members)).split_with_sizes(received)
        pieces = zip(route.received, incoming, strict=True)
        arrivals += [(piece, part.view(piece.shape)) for piece, part in pieces if piece.size]
    result = local.new_empty(route.shape) if route.tiles else local.new_zeros(route.shape)
    for piece, part in arrivals:
        (result[piece.where].copy_ if route.tiles else result[piece.where].add_)(part)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, local: Tensor, source: Layout, target: Layout) -> Tensor:
        ctx.group, ctx.layouts = group, (target, source)
        return _move(group, local, source, target)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        return None, exchange(ctx.group, gradient, *ctx.layouts), None, None


def exchange(group: Group, local: Tensor, source: Layout, target: Layout) -> Tensor:
    """Collective. Returns this rank's box of `target`, given its box of `source`."""
    return local if source == target else _Exchange.apply(group, local, source, target)


def all_gather(tensor: Tensor, process_group: Any) -> Tensor:
    """Stacks each rank's tensor, in one round of messages where a ring would take several."""
    sizes = [tensor.numel()] * process_group.size()
    incoming = begin_all_to_all(tensor.reshape(-1).repeat(len(sizes)), sizes, sizes, process_group)
    return wait_for(incoming).view(-1, *tensor.shape)


class _Idle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Shape, dtype: torch.dtype, *operands: Tensor) -> Tensor:
        ctx.operands = [(operand.shape, operand.dtype) for operand in operands]
        return operands[0].new_empty(shape, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.operands)
        return None, None, *(zero + gradient.sum() if gradient.requires_grad else zero for zero in zeros)


def idle(box: Box, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
    """Returns the empty result of a rank that sits a layer out, linked to the layer's operands."""
    return _Idle.apply(extents(box), dtype, *(operand for operand in operands if operand is not None))
