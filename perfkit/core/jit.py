"""Compiles the planners' inner loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiles a loop that allocates nothing. Without reference counts it compiles and runs much faster."""
    options: dict[str, Any] = {"nogil": True, "_nrt": False}
    try:
        dispatcher: Any = numba.njit(function, cache=True, **options)
    except RuntimeError:  # No folder can take the cache.
        return cast(Function, numba.njit(function, **options))
    save = dispatcher._cache.save_overload

    def save_if_there_is_room(*args: Any) -> None:
        with contextlib.suppress(OSError):  # numba would let a full disk end the training run.
            save(*args)

    dispatcher._cache.save_overload = save_if_there_is_room
    return cast(Function, dispatcher)
