"""Notices when user code reads a weight's `.grad`, so that a released gradient is never a silent None."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

_GRAD: Any = Tensor.grad
# They only look for gradients to free or to move, or are told what is released.
_NOT_READERS = ("perfkit.", "torch.optim.", "torch.nn.parallel.", "torch.distributed.", "torch.amp.")
_HOUSEKEEPING = ("zero_grad", "_apply")
_LIBRARIES = ("torch.", "lightning", "pytorch_lightning")
_watches: list[GradientWatch] = []


class GradientWatch:
    """A context in which each read of a watched weight's gradient calls `on_read` with its file and line."""

    def __init__(self, on_read: Callable[[str], None]) -> None:
        self.on_read = on_read
        self.watched: set[int] = set()

    def watch(self, weights: Iterable[Tensor]) -> None:
        self.watched.update(map(id, weights))

    def __enter__(self) -> GradientWatch:
        if not _watches:
            nn.Parameter.grad = property(_read, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]
        _watches.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _watches.remove(self)
        if not _watches:
            del nn.Parameter.grad


def _read(weight: Tensor) -> Tensor | None:
    watch = _watches[-1] if _watches else None  # A dry run's hides the fit's.
    if watch is not None and id(weight) in watch.watched:
        frame: Any = sys._getframe(1)
        if not _module_of(frame).startswith(_NOT_READERS) and frame.f_code.co_name not in _HOUSEKEEPING:
            while frame.f_back is not None and _module_of(frame).startswith(_LIBRARIES):
                frame = frame.f_back
            if not _module_of(frame).startswith("perfkit."):
                watch.on_read(f"{frame.f_code.co_filename}, line {frame.f_lineno}")
    return _GRAD.__get__(weight)


def _module_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "")
