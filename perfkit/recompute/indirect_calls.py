"""Shows Python's profile hook the calls that `functools.partial` or `map` make to a C++ extension.

The hook hears only of calls from Python code. So while a step is recorded, a Python function stands in for
each of the extension's, in every module and `partial` that holds it.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType
from typing import Any

from perfkit._torch.extensions import extension_names
from perfkit.recompute.pointer_escapes import is_from


class _Holders:
    """The modules' globals and the `partial`s that hold the extensions' functions."""

    def __init__(self, names: frozenset[str]) -> None:
        builtins = (item for item in gc.get_objects() if type(item) is BuiltinFunctionType)
        functions = [function for function in builtins if is_from(names, function)]
        self.stand_ins = {id(function): _in_python(function) for function in functions}
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.partials: weakref.WeakSet[functools.partial[Any]] = weakref.WeakSet()
        for holder in gc.get_referrers(*functions) if functions else ():
            if type(holder) is functools.partial:
                self.partials.add(holder)
            elif type(holder) is dict and "__spec__" in holder:
                self.globals += [(holder, key) for key, item in holder.items() if id(item) in self.stand_ins]

    def swap(self, others: dict[int, Any]) -> None:
        for space, key in self.globals:
            if id(space.get(key)) in others:
                space[key] = others[id(space[key])]
        for each in self.partials:
            if id(each.func) in others:
                each.__setstate__((others[id(each.func)], each.args, each.keywords, vars(each)))  # type: ignore[attr-defined]


def _in_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


_holders = functools.lru_cache(maxsize=1)(_Holders)


@contextmanager
def indirect_calls_shown(*, search_again: bool) -> Iterator[None]:
    """The search for holders reads all of Python's objects, so most steps use the last one's result."""
    if not (names := extension_names()):
        yield
        return
    if search_again:
        _holders.cache_clear()
    holders = _holders(names)
    holders.swap(holders.stand_ins)
    try:
        yield
    finally:
        holders.swap({id(each): each.__wrapped__ for each in holders.stand_ins.values()})  # type: ignore[attr-defined]
