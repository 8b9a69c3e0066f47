"""Gives a step's next run the items that an undone run took from an iterator."""

from __future__ import annotations

import copy
import functools
import io
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from perfkit._torch.tensors import no_torch_function, tree_leaves, version_of

Generators = Sequence[tuple[Callable[[], Any], Callable[[Any], Any]]]  # their states' get and set


class _Taken(NamedTuple):
    item: Any
    error: Exception | None
    writes: list[Callable[[], Any]]  # They redo what making it wrote into the step's state.
    draws: list[tuple[Callable[[], Any], Callable[[Any], Any], Any, Any]]  # with the states before and after


def is_opaque_iterator(item: Any) -> bool:
    """Whether it is an iterator whose position no copy of its attributes would hold."""
    if not isinstance(item, Iterator) or isinstance(item, io.IOBase):
        return False
    return not hasattr(item, "__dict__") or type(item).__module__.startswith("torch.utils.data")


class Rewindable:
    """Takes an iterator's place. Between `mark` and `rewind`, it remembers what it gives."""

    __slots__ = ("_generators", "_holders", "_pending", "_taken", "source")

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self._pending: deque[_Taken] = deque()
        self._taken: list[list[_Taken]] = []  # since each mark
        self._generators: Generators = ()
        self._holders: Sequence[Any] = ()

    @property
    def is_idle(self) -> bool:
        return not self._pending and not self._taken

    def mark(self, generators: Generators, holders: Sequence[Any]) -> None:
        """Making an item may draw from the `generators`, and write into the `holders`."""
        self._taken.append([])
        self._generators, self._holders = generators, holders

    def rewind(self) -> None:
        self._pending.extendleft(reversed(self._taken.pop()))

    def keep(self) -> None:
        """Ends the last mark, for a run that stands."""
        taken = self._taken.pop()
        if self._taken:
            self._taken[-1] += taken

    def __iter__(self) -> Rewindable:
        return self

    def __next__(self) -> Any:
        if self.is_idle:
            return next(self.source)
        is_again = bool(self._pending)
        taken = self._pending.popleft() if is_again else self._take()
        if self._taken:
            self._taken[-1].append(taken)
        with no_torch_function():  # A pipeline would take these for ops of the step.
            for redo in taken.writes if is_again else ():
                redo()
            # Making the item drew random numbers, as a shuffle does.
            for get, set_state, before, after in taken.draws:
                if is_same_state(get(), before):
                    set_state(after)
            if taken.error is not None:
                raise taken.error
            with suppress(Exception):  # The step may write to it.
                return copy.deepcopy(taken.item) if self._taken else taken.item
        return taken.item

    def _take(self) -> _Taken:
        item, error = None, None
        with no_torch_function():
            before = [get() for get, _ in self._generators]
            contents = [_contents(holder) for holder in self._holders]
        try:
            item = next(self.source)
        except Exception as raised:
            error = raised
        with no_torch_function():
            states = [(*pair, old, pair[0]()) for pair, old in zip(self._generators, before, strict=True)]
            writes = [redo for pair in zip(self._holders, contents, strict=True) for redo in _writes(*pair)]
            return _Taken(item, error, writes, [entry for entry in states if not is_same_state(*entry[2:])])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.source.__reduce_ex__(protocol)


def _contents(holder: Any) -> Any:
    if isinstance(holder, Tensor):
        return None if holder.is_inference() else version_of(holder)
    if isinstance(holder, np.ndarray):
        return holder.copy() if holder.flags.writeable and not isinstance(holder, np.memmap) else None
    if isinstance(holder, dict):
        return dict(holder)
    return list(holder) if isinstance(holder, list | deque | set) else None


def _refill(holder: Any, items: list[Any]) -> None:
    holder.clear()
    (holder.update if isinstance(holder, set) else holder.extend)(items)


def _writes(holder: Any, before: Any) -> Iterator[Callable[[], Any]]:
    """Yields calls that make the changes since `before` again."""
    if isinstance(holder, dict):
        changed = {key: item for key, item in holder.items() if key not in before or before[key] is not item}
        yield from [functools.partial(holder.update, changed)] if changed else []
        yield from (functools.partial(holder.pop, key, None) for key in before if key not in holder)
    elif isinstance(holder, np.ndarray):
        if before is not None and holder.tobytes() != before.tobytes():
            yield functools.partial(np.copyto, holder, holder.copy())
    elif isinstance(holder, list | deque | set):
        if len(holder) != len(before) or not all(map(operator.is_, holder, before)):
            yield functools.partial(_refill, holder, list(holder))
    elif before != _contents(holder):
        yield functools.partial(holder.detach().copy_, holder.detach().clone())


def is_same_state(first: Any, second: Any) -> bool:
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(np.array_equal(a, b) if isinstance(a, np.ndarray | Tensor) else a == b for a, b in pairs)
