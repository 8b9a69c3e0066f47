"""Compiles the planners' inner loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """For loops that allocate nothing: without reference counts they compile and run much faster."""
    options: dict[str, Any] = {"nogil": True, "_nrt": False}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # No folder can take the cache.
        return cast(Function, numba.njit(function, **options))
