"""Finds the tensors inside a batch, and among an op's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 8
_NO_TENSORS = frozenset((type(None), int, float, bool, str))


def leaves_in(data: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """Returns each leaf in nested containers and plain objects, such as a graph batch, once and in order."""
    found: list[Any] = []
    seen: dict[int, Any] = {}  # Holds what it has seen, so that no id is used twice.
    pending = [(data, 0)]
    while pending:
        item, depth = pending.pop()
        if id(item) in seen or depth > _MAX_DEPTH or isinstance(item, str | bytes | int | float):
            continue
        seen[id(item)] = item
        if is_leaf(item):
            found.append(item)
        else:
            pending += [(child, depth + 1) for child in reversed(list(_children(item)))]
    return found


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, type | ModuleType | nn.Module):
        return ()
    slots = [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
    return [*getattr(item, "__dict__", {}).values(), *slots]


def tensors_in(data: Any) -> list[Tensor]:
    return leaves_in(data, lambda item: isinstance(item, Tensor))


def shapes_in(data: Any) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors_in(data) if not tensor.is_nested]


def tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    """Returns an op's tensors, with repeats. It runs for every op, so it opens only lists, tuples, dicts."""
    found: list[Tensor] = []
    for item in arguments:
        if type(item) in _NO_TENSORS:  # Asking whether something is a tensor is slow.
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_among(item)
        elif isinstance(item, dict):
            found += tensors_among(item.values())
    return found
