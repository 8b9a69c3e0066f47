"""Checks that each micro-batch gave an event its share of the arguments that the whole batch gives it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.microbatch.events import OpCall
from perfkit.microbatch.rules import is_close

Inputs = dict[Hashable, Any]  # tensors and Python values, by their place among the arguments
_PLAIN = frozenset((int, float, bool, complex, str))
_MADE_BY_AN_EVENT, _AN_OBJECT = object(), object()


class Share(NamedTuple):
    """A micro-batch's samples, counted within the whole batch."""

    start: int
    stop: int
    total: int

    def whole_size(self, size: int) -> int:
        return size * self.total // (self.stop - self.start)

    def offset(self, whole_size: int) -> int:
        return whole_size * self.start // self.total


def inputs_of(call: OpCall, is_input: Callable[[Tensor], bool]) -> Inputs:
    inputs: Inputs = {}
    pending: list[tuple[Hashable, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for place, item in pending:
        if item is None or type(item) in _PLAIN:
            inputs[place] = item
        elif isinstance(item, Tensor):
            inputs[place] = item if is_input(item) else _MADE_BY_AN_EVENT
        elif isinstance(item, dict):
            pending += [((place, name), part) for name, part in item.items()]
        elif isinstance(item, list | tuple):
            if all(type(part) in _PLAIN for part in item):
                inputs[place] = list(item)
            else:
                pending += [((place, at), part) for at, part in enumerate(item)]
        elif isinstance(item, slice):
            pending.append((place, (item.start, item.stop, item.step)))
        elif hasattr(item, "__array_interface__"):
            inputs[place] = item.tolist()
        elif call.is_unit and hasattr(item, "__dict__"):  # such as a batch of graphs, or a cache
            inputs[place] = _AN_OBJECT
    return inputs


def differing_dim(part: Sequence[int], whole: Sequence[int]) -> int | None:
    """Returns the only dimension in which two shapes differ, or None."""
    dims = [dim for dim, (a, b) in enumerate(zip(part, whole, strict=False)) if a != b]
    return dims[0] if len(dims) == 1 and len(part) == len(whole) else None


def _hides_nothing(mask: Tensor) -> bool:
    """Whether it is all zeros, all ones or causal, and so what a layer would assume without it."""
    is_set = mask != 0
    if not is_set.any() or (mask == 1).all():
        return True
    if mask.dim() < 2:
        return False
    future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device)
    future = future.triu(mask.size(-1) - mask.size(-2) + 1)
    return bool(future.any() and ((is_set == future).all() or (mask == ~future).all()))


class InputChecker:
    """Compares inputs for one run on the whole batch. A mask that every block gets is compared once."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._shares = shares
        self._is_complete = shares[-1].stop == shares[-1].total
        self._known: dict[tuple[int, ...], tuple[str, Any]] = {}

    def compare(
        self, whole: Inputs, parts: Sequence[Inputs], is_unit: bool, sized: Collection[Hashable] = ()
    ) -> dict[Hashable, str]:
        """Returns, for each place, "same", "rows" (the parts join to the whole), "different" or "unknown"."""
        verdicts = {}
        for place in whole.keys() | {place for part in parts for place in part}:
            expected, found = whole.get(place), [part.get(place) for part in parts]
            if expected is _AN_OBJECT:
                verdicts[place] = "unknown"
            elif place in sized or all(item is expected for item in found):
                continue
            elif isinstance(expected, Tensor):
                # A model may leave out a mask that hides nothing.
                is_given = all(isinstance(item, Tensor) or (is_unit and item is None) for item in found)
                verdicts[place] = self._of_tensors(expected, found) if is_given else "different"
            elif any(isinstance(item, Tensor) for item in found):
                verdicts[place] = "different"
            elif all(item == expected for item in found):
                verdicts[place] = "same"
            elif is_unit and all(isinstance(item, list) for item in (expected, *found)):
                joined = [entry for item in found for entry in item]  # type: ignore[union-attr]
                is_start = joined == (expected if self._is_complete else expected[: len(joined)])  # type: ignore[index]
                verdicts[place] = "rows" if is_start else "different"
            else:
                verdicts[place] = "different"
        return verdicts

    def _of_tensors(self, whole: Tensor, parts: list[Any]) -> str:
        identity = id(whole), *map(id, parts)
        if identity not in self._known:  # It holds them, so that no id is used twice.
            self._known[identity] = self._compare_tensors(whole, parts), (whole, parts)
        return self._known[identity][0]

    def _compare_tensors(self, whole: Tensor, parts: list[Tensor | None]) -> str:
        given = [part for part in parts if part is not None]
        if given and all(part.shape == whole.shape for part in given):
            if all(part is whole or is_close(part, whole) for part in given):
                return "same"
            return "different"
        dims = {differing_dim(part.shape, whole.shape) for part in given if part.shape != whole.shape}
        if not given:
            return "rows" if not self._is_complete or _hides_nothing(whole) else "different"
        if len(dims) != 1 or (dim := dims.pop()) is None:
            return "different"
        size, offset = whole.size(dim), 0
        for part, share in zip(parts, self._shares, strict=True):
            length = size * (share.stop - share.start) // share.total if part is None else part.size(dim)
            if offset + length > size:
                return "different"
            own = whole.narrow(dim, offset, length)
            if not (_hides_nothing(own) if part is None else is_close(part, own)):
                return "different"
            offset += length
        return "rows" if offset == size or not self._is_complete else "different"
