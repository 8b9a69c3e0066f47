"""Pauses the garbage collector, whose passes cost by all that the process holds, and leaves it no cycles."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Iterator
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def without_frames(error: Error) -> Error:
    """Returns a caught error without its traceback.

    One that a variable has held is in a cycle with every caller's frame, and the optimizer's has gradients.
    """
    traceback.clear_frames(error.__traceback__)
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
