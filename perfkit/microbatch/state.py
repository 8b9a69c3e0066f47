"""What a step writes into its modules: counters, lists, buffers, metrics, generators and iterators.

It is a diff, so that one run's writes can be undone, and another's sent to other ranks. `core/snapshot.py`
reaches further, but is too slow for every micro-batch.
"""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from perfkit._torch.modules import BUFFERS, REROUTED_CALL, buffers_of
from perfkit._torch.tensors import lazy_clone, version_of
from perfkit.core.rewinding import Rewindable, is_opaque_iterator, is_same_state
from perfkit.core.rng import generator_access
from perfkit.core.storages import can_copy_on_write, put_back
from perfkit.distributed.skeleton import is_dense

Path = tuple[Any, ...]
_MACHINERY = frozenset(vars(nn.Module())) - {BUFFERS} | {"_trainer", "_metric_attributes", "_hparams", "log"}
_MACHINERY |= {REROUTED_CALL}
_LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "perfkit", "mlflow", "logging")
_MOST_DEPTH, _MOST_KEYS, _SMALL_BYTES = 4, 512, 64 * 2**10
_GONE = "gone"


class Change(NamedTuple):
    """One entry of a module, or of a container in it, that the step has written."""

    holder: Path
    key: Any
    kind: str  # "set", "fill", "extend", "reseed" or "gone"
    value: Any = None
    kept: int = 0  # how much of a list stays

    @property
    def name(self) -> str:
        return ".".join(str(part) for part in (*self.holder, self.key) if part not in ("", BUFFERS))


class _Holder(NamedTuple):
    entries: dict[Any, Any]
    before: dict[Any, Any]
    contents: dict[Any, Any]  # of the values that can change in place


class ModuleState:
    """The modules as they are when this is made. Close one that is `restorable`."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        written: Collection[Path] | None,
        restorable: bool,
        with_buffers: bool = True,
    ) -> None:
        """Tensors in `written`, or all with None, are compared by value, since `.data` hides a write."""
        self._holders: dict[Path, _Holder] = {}
        self._written, self._restorable = written, restorable
        self._seen: set[int] = set() if with_buffers else {id(buffers_of(m)) for m in modules.values()}
        self.tensor_ids: set[int] = set()
        self._iterators: list[tuple[dict[Any, Any], Any, Rewindable]] = []
        self._generators: list[Any] = []
        for name, module in modules.items():
            # A library's private attributes are caches, and flags for what it has set up in this process.
            is_foreign = type(module).__module__.startswith(("transformers.", "torch."))
            self._note((name,), buffers_of(module) if is_foreign else vars(module))
        self._mark_iterators()

    @property
    def has_iterators(self) -> bool:
        return bool(self._iterators)

    def _mark_iterators(self) -> None:
        if not self._iterators:
            return
        shared = filter(None, map(generator_access, (torch.default_generator, random, np.random)))
        generators = [*shared, *self._generators]
        for *_, iterator in self._iterators:
            iterator.mark(generators, [holder.entries for holder in self._holders.values()])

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
                self.tensor_ids.add(id(value))
                is_compared = self._written is None or (*path, key) in self._written
                copy = _copy_of(value) if is_compared or self._restorable else None
                holder.contents[key] = version_of(value), copy, is_compared
            elif access := generator_access(value):
                self._generators.append(access)
                holder.contents[key] = access[0]()
            elif is_opaque_iterator(value):
                if self._restorable:
                    iterator = value if isinstance(value, Rewindable) else Rewindable(value)
                    entries[key] = holder.before[key] = iterator
                    self._iterators.append((entries, key, iterator))
            elif isinstance(value, np.ndarray):
                if value.nbytes <= _SMALL_BYTES and value.flags.writeable:
                    holder.contents[key] = value.copy()
            elif _is_users_object(value):
                self._note((*path, key), vars(value))

    def _all_changes(self) -> list[Change]:
        return [change for path, holder in self._holders.items() for change in _changes_in(path, holder)]

    def written_values(self) -> list[Any]:
        return [change.value for change in self._all_changes()]

    def filled(self) -> set[Path]:
        """Returns the places of the tensors and arrays that were written in place."""
        return {(*change.holder, change.key) for change in self._all_changes() if change.kind == "fill"}

    def changes(self) -> list[Change]:
        """Returns copies of those that are plain data, and so can go to another rank."""
        return [
            change._replace(value=_copy_of(change.value, lazily=False)) if change.kind == "fill" else change
            for change in self._all_changes()
            if is_data(change.value)
        ]

    def rewind(self, *, iterators: bool = True) -> None:
        """Undoes all changes. Iterators will give the same items again."""
        self.restore(self._all_changes())
        for *_, iterator in self._iterators:
            iterator.rewind() if iterators else iterator.keep()
        self._mark_iterators()

    def close(self) -> None:
        for entries, key, iterator in self._iterators:
            iterator.keep()
            if entries.get(key) is iterator and iterator.is_idle:
                entries[key] = iterator.source
        self._iterators = []

    def restore(self, changes: list[Change]) -> None:
        for change in changes:
            entries, before, contents = self._holders[change.holder]
            if change.key not in before:
                del entries[change.key]
                continue
            value = entries[change.key] = before[change.key]
            if isinstance(value, Tensor) and change.key in contents:
                _, copy, is_compared = contents[change.key]
                if copy is not None:
                    put_back(value, copy)
                contents[change.key] = version_of(value), copy, is_compared
            elif isinstance(value, np.ndarray) and change.key in contents:
                value[...] = contents[change.key]
            elif access := generator_access(value):
                access[1](contents[change.key])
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
            elif change.kind == "reseed":
                if access := generator_access(entries.get(key)):
                    access[1](change.value)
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
    for key in before.keys() - entries.keys() - (_MACHINERY if len(path) == 1 else set()):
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
            if not (is_same and kept == len(value) == len(contents[key])):
                yield Change(path, key, "extend", list(value)[kept:], kept)
        elif not is_same:
            yield Change(path, key, "set", value)
        elif access := generator_access(value):
            if not is_same_state(state := access[0](), contents[key]):
                yield Change(path, key, "reseed", state)
        elif isinstance(value, Tensor):
            version, copy, is_compared = contents[key]
            if version_of(value) != version or (is_compared and not _same(value, copy)):
                yield Change(path, key, "fill", value)
        elif value.tobytes() != contents[key].tobytes():
            yield Change(path, key, "fill", value)


def _copy_of(value: Any, lazily: bool = True) -> Any:
    """A large constant, such as a causal mask, is not worth copying for every batch."""
    if not isinstance(value, Tensor):
        return value.copy()
    is_lazy = (
        lazily and value.is_cpu and value.nbytes > _SMALL_BYTES and can_copy_on_write(value.untyped_storage())
    )
    return lazy_clone(value.detach()) if is_lazy else value.detach().clone()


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
