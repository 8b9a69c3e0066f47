"""Names the file and line of the code that perfkit refuses, which is often deep in a library."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from perfkit.core.trees import tensors_among
from perfkit.errors import PerfkitError

_LIGHTNING = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"})
_MACHINERY = _LIGHTNING | {"perfkit", "torch"} | sys.stdlib_module_names
_INSTALLED = ("site-packages", "dist-packages")


def is_machinery(frame: FrameType) -> bool:
    """Whether the frame is Python's, torch's, Lightning's or perfkit's, which only pass a call on."""
    path = _module_path(frame)
    return path[0] in _MACHINERY and not (path[0] in _LIGHTNING and "callbacks" in path)


def calling_line() -> str:
    """Returns the running line of the model, a callback or a library of theirs, or "" if none runs.

    A line in an installed library comes with the user's line that leads there.
    """
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_trainers_loop(frame):
        if not is_machinery(frame):
            code = frame.f_code
            is_users = not any(folder in code.co_filename for folder in _INSTALLED)
            if is_users or not lines:
                lines.append(f"{code.co_filename}:{frame.f_lineno}, in {code.co_name}")
            if is_users:
                break
        frame = frame.f_back
    return ", called from ".join(lines)


def refuse_call(message: str) -> PerfkitError:
    """Returns the refusal of what the running code does, with its file and line."""
    return PerfkitError(message + (f" The call is at {line}." if (line := calling_line()) else ""))


def refuse_code(code: Any, message: str) -> PerfkitError:
    """Returns the refusal of a function, a class or an object's class, with where that is defined."""
    code = getattr(code, "func", code)  # of a partial
    code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    with suppress(OSError, TypeError):  # It has no source.
        code = inspect.unwrap(code)
        line = inspect.getsourcelines(code)[1]
        message += f" {code.__qualname__} is defined at {inspect.getsourcefile(code)}:{line}."
    return PerfkitError(message)


def first_difference(
    run: Callable[[], object], undone: Callable[[], AbstractContextManager[Any]], tolerance: float
) -> str:
    """Calls `run` twice, each in `undone`. Returns the line of the first op whose result differs, or ""."""
    first, again = _Results(), _Results()
    for results in (first, again):
        with suppress(Exception), undone(), torch.no_grad(), results:  # The ops before an error still count.
            run()
    for (line, norms), (other_line, others) in zip(first.seen, again.seen, strict=False):
        is_same_op = line == other_line and len(norms) == len(others)
        if not is_same_op or not np.allclose(norms, others, tolerance, 0, equal_nan=True):
            return line
    return ""


class _Results(TorchFunctionMode):
    """Notes each op's line, and the norms of its results."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, list[float]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" not in getattr(func, "__name__", "") and (line := calling_line()):
            with suppress(RuntimeError):  # It has no norm.
                self.seen.append((line, [float(each.float().norm()) for each in tensors_among([result])]))
        return result


def _module_path(frame: FrameType) -> list[str]:
    return str(frame.f_globals.get("__name__", "")).split(".")


def _is_trainers_loop(frame: FrameType) -> bool:
    """Beyond it lies only the user's call of `fit`, which is the cause of nothing."""
    path = _module_path(frame)
    return path[0] in _LIGHTNING and ("loops" in path or frame.f_code.co_name == "_run")
