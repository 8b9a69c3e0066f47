"""Compiles the planners' inner loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """For loops that allocate nothing: without reference counts they compile and run much faster."""
    try:
        return numba.njit(function, cache=True, nogil=True, _nrt=False)
    except RuntimeError:  # No folder can take the cache.
        return numba.njit(function, nogil=True, _nrt=False)
