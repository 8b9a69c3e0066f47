"""What a step writes into the glue modules: counters, lists, buffers and metrics.

Only the last stage runs the step to its end, so after each batch its changes go to every rank.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from perfkit._torch.modules import BUFFERS, buffers_of
from perfkit._torch.tensors import version_of
from perfkit.distributed.skeleton import is_dense

Path = tuple[Any, ...]
_MACHINERY = frozenset(vars(nn.Module())) - {BUFFERS} | {"_trainer", "_metric_attributes", "_hparams"}
_LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "perfkit", "mlflow", "logging")
_MOST_DEPTH, _MOST_KEYS, _SMALL_BYTES = 4, 512, 64 * 2**10
_GONE = "gone"


class Change(NamedTuple):
    holder: Path
    key: Any
    kind: str  # "set", "fill", "extend" or "gone"
    value: Any = None
    kept: int = 0  # how much of a list stays

    @property
    def name(self) -> str:
        return ".".join(str(part) for part in (*self.holder, self.key) if part not in ("", BUFFERS))


class _Holder(NamedTuple):
    entries: dict[Any, Any]
    before: dict[Any, Any]
    contents: dict[Any, Any]  # of the values that can change in place


class State:
    """As it is when this is made. Tensors in `written` are compared by value, since `.data` hides a write."""

    def __init__(
        self, modules: Mapping[str, nn.Module], written: Collection[Path] | None, restorable: bool
    ) -> None:
        """With `written=None`, all tensors are."""
        self._holders: dict[Path, _Holder] = {}
        self._written, self._restorable = written, restorable
        self._seen: set[int] = set()
        for name, module in modules.items():
            # A library's private attributes are caches, and flags for what it has set up in this process.
            is_foreign = type(module).__module__.startswith(("transformers.", "torch."))
            self._note((name,), buffers_of(module) if is_foreign else vars(module))

    def _note(self, path: Path, entries: dict[Any, Any]) -> None:
        if id(entries) in self._seen or len(path) > _MOST_DEPTH or len(entries) > _MOST_KEYS:
            return
        self._seen.add(id(entries))
        holder = self._holders[path] = _Holder(entries, dict(entries), {})
        for key, value in entries.items():
            if value is None or isinstance(value, Number | str) or (len(path) == 1 and key in _MACHINERY):
                continue
            if isinstance(value, list | deque | set):
                holder.contents[key] = list(value)
            elif isinstance(value, dict):
                self._note((*path, key), value)
            elif is_dense(value) and not isinstance(value, nn.Parameter) and not value.is_inference():
                is_compared = self._written is None or (*path, key) in self._written
                is_copied = is_compared or (self._restorable and value.nbytes <= _SMALL_BYTES)
                holder.contents[key] = (
                    version_of(value),
                    value.detach().clone() if is_copied else None,
                    is_compared,
                )
            elif isinstance(value, np.ndarray):
                if value.nbytes <= _SMALL_BYTES:
                    holder.contents[key] = value.copy()
            elif _is_users_object(value):
                self._note((*path, key), vars(value))

    def changes(self) -> list[Change]:
        return [change for path, holder in self._holders.items() for change in _changes_in(path, holder)]

    def restore(self, changes: list[Change]) -> None:
        for change in changes:
            entries, before, contents = self._holders[change.holder]
            if change.key not in before:
                del entries[change.key]
                continue
            value = entries[change.key] = before[change.key]
            if isinstance(value, Tensor) and change.key in contents:
                _, copy, is_compared = contents[change.key]
                if copy is not None and not torch.equal(value, copy):
                    value.detach().copy_(copy)
                contents[change.key] = version_of(value), copy, is_compared
            elif isinstance(value, np.ndarray) and change.key in contents:
                value[...] = contents[change.key]
            elif change.key in contents:
                _refill(value, contents[change.key])

    def apply(self, changes: list[Change]) -> None:
        """Whatever this rank has done to the same entries since is overruled."""
        for change in changes:
            if change.holder not in self._holders:
                continue
            entries, before, contents = self._holders[change.holder]
            key, old = change.key, before.get(change.key)
            if change.kind == _GONE:
                entries.pop(key, None)
            elif change.kind == "extend" and key in contents:
                entries[key] = old
                _refill(old, contents[key][: change.kept] + change.value)
            elif change.kind == "fill" and getattr(old, "shape", None) == change.value.shape:
                entries[key] = old
                (old.detach() if isinstance(old, Tensor) else old)[...] = change.value  # type: ignore[index]
            else:
                entries[key] = change.value


def _changes_in(path: Path, holder: _Holder) -> Iterator[Change]:
    entries, before, contents = holder
    for key in before.keys() - entries.keys():
        yield Change(path, key, _GONE)
    for key, value in entries.items():
        if len(path) == 1 and key in _MACHINERY:
            continue
        is_same = key in before and before[key] is value
        if is_same and key not in contents:
            continue
        if isinstance(value, list | deque | set) and key in contents and type(value) is type(before[key]):
            kept = sum(takewhile(bool, map(operator.is_, contents[key], value)))
            kept = 0 if isinstance(value, set) and kept < len(value) else kept
            if not kept == len(value) == len(contents[key]) and is_data(added := list(value)[kept:]):
                yield Change(path, key, "extend", added, kept)
        elif not is_same:
            if is_data(value):
                yield Change(path, key, "set", value)
        elif isinstance(value, Tensor):
            version, copy, is_compared = contents[key]
            if version_of(value) != version or (is_compared and not _same(value, copy)):
                yield Change(path, key, "fill", value.detach().clone())
        elif value.tobytes() != contents[key].tobytes():
            yield Change(path, key, "fill", value.copy())


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _is_users_object(value: Any) -> bool:
    is_plain = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)
    return is_plain and type(value).__module__.partition(".")[0] not in (*_LIBRARIES, "builtins")


def is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | deque | set):
        return all(map(is_data, value))
    if isinstance(value, dict):
        return all(map(is_data, value.values()))
    if isinstance(value, Tensor):
        return is_dense(value) and not isinstance(value, nn.Parameter)
    return value is None or isinstance(value, Number | str | bytes | np.ndarray | np.generic)
