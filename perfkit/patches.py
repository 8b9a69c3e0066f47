"""Temporary replacements of attributes, which leave nothing behind."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Wraps callables on objects, classes or modules until `undo`.

    Several owners may wrap one callable and undo in any order: a wrapper that is undone while
    another lies over it passes calls through, and leaves with that one.
    """

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become `around(original, ...)`."""
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if state["active"] else original(*args, **kwargs)

        state = {"active": True, "replaced": vars(owner).get(name, _ABSENT)}
        wrapper.perfkit_patch = state  # type: ignore[attr-defined]
        setattr(owner, name, wrapper)
        self._made.append((owner, name, state))

    def undo(self) -> None:
        while self._made:
            owner, name, state = self._made.pop()
            state["active"] = False
            while (top := getattr(vars(owner).get(name), "perfkit_patch", None)) and not top["active"]:
                if top["replaced"] is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, top["replaced"])
