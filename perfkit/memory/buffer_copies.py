"""Copies a model's small buffers before every step, into the same memory each time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.modules import buffers_of
from perfkit._torch.tensors import copy_each
from perfkit.core.snapshot import are_the_same, container_restorer
from perfkit.core.storages import dense, put_back, storages_of

_SMALL_BYTES = 64 * 2**10
_VALUES, _FORM = methodcaller("values"), attrgetter("shape", "dtype", "device")


class BufferCopies:
    """Which buffers the layers hold, and the values of the small ones. `large` lists the others."""

    def __init__(self, tables: list[dict[str, Any]]) -> None:
        self._tables, self._members = tables, _members_of(tables)
        self._restorers = [container_restorer(table) for table in tables if isinstance(table, dict)]
        self._small, self.large = _split_by_size(tables)
        self._has_lazy = any(map(nn.parameter.is_lazy, self.large))
        self._forms = list(map(_FORM, self._small))
        self._copies = [buffer.detach().clone() for buffer in self._small]

    def taken_again(self, tables: list[dict[str, Any]]) -> BufferCopies:
        """Returns copies of the buffers as they are now: these, unless a buffer is new or has a new form."""
        is_same = not self._has_lazy and are_the_same(_members_of(tables), self._members)
        if not is_same or list(map(_FORM, self._small)) != self._forms:
            return BufferCopies(tables)
        if self._small:
            with torch.no_grad():
                copy_each(self._copies, self._small)
        return self

    def were_replaced(self) -> bool:
        return not are_the_same(_members_of(self._tables), self._members)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()
        for buffer, copy in zip(self._small, self._copies, strict=True):
            put_back(buffer, copy)


def bytes_of_copies(module: nn.Module) -> Counter[str]:
    """Returns what a `BufferCopies` of the module holds on each device."""
    found = Counter[str]()
    for buffer in _split_by_size(map(buffers_of, module.modules()))[0]:
        found[str(next(storages_of(buffer)).device)] += buffer.nbytes
    return found


def _members_of(tables: list[dict[str, Any]]) -> list[Tensor | None]:
    return list(chain.from_iterable(map(_VALUES, tables)))


def _split_by_size(tables: Iterable[dict[str, Any]]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the buffers to copy at every step, and the others. No version shows a write to statistics."""
    small, large = list[Tensor](), list[Tensor]()
    for name, buffer in (item for table in tables for item in table.items() if item[1] is not None):
        is_dense = not nn.parameter.is_lazy(buffer) and dense(buffer) is not None
        is_small = is_dense and (buffer.nbytes <= _SMALL_BYTES or name in ("running_mean", "running_var"))
        (small if is_small else large).append(buffer)
    return small, large
