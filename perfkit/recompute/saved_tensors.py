"""What an autograd graph holds for backward. It only looks: nothing is unpacked or recomputed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from perfkit._torch.autograd import node_number, saved_by
from perfkit.core.storages import storages_of
from perfkit.recompute.values import ValueView


def nodes_under(roots: Iterable[Any]) -> list[Any]:
    """The backward nodes behind tensors or gradient edges, in forward's order, without the weights' own."""
    tops = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    seen = {node for node in tops if node is not None and not hasattr(node, "variable")}
    pending = list(seen)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen and not hasattr(node, "variable"):
                seen.add(node)
                pending.append(node)
    return sorted(seen, key=node_number)


def kept_storages(
    nodes: Iterable[Any], left_out: Iterable[UntypedStorage]
) -> Iterator[tuple[Any, UntypedStorage]]:
    """Lists each saved storage once, with the first node that keeps it."""
    seen: dict[int, Any] = {id(storage): storage for storage in left_out}
    for node in nodes:
        pending = saved_by(node)
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, UntypedStorage):
                yield node, item
            else:
                pending += _held_by(item)


def _held_by(item: Any) -> Iterable[Any]:
    if isinstance(item, Tensor):
        return storages_of(item)
    if isinstance(item, tuple | list):
        return item
    if isinstance(item, ValueView):  # A dropped value holds what its replay will read.
        value = item.value
        return (
            [value.storage] if value.recipe is None else [*value.recipe.sources, *value.recipe.own_tensors()]
        )
    # A traced or checked step's handle.
    return [getattr(item, "packed", None), getattr(item, "source", None)]
