"""Notices the calls in which a kernel could write a tensor unseen: custom Functions, Triton, C++ extensions.

A dispatch mode sees none of them. Python's profile hook does, at a price in host time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from perfkit._torch.autograd import in_custom_function
from perfkit._torch.compiler import never_compiled
from perfkit._torch.extensions import extension_names
from perfkit._torch.tensors import tree_leaves
from perfkit.core.storages import storages_of
from perfkit.patches import Patches

CUSTOM_FUNCTION = "a custom autograd.Function could write it"
TRITON = "a Triton kernel could write it"
EXTENSION = "a C++ extension could write it"
ADDRESS = "its address was handed out"
# Every launch of Triton's begins in one of these functions.
_TRITON_LAUNCHERS = frozenset(("run", "runner"))


class profile_hook:
    """Sets Python's profile hook for a while. It surrounds each op, so it makes as few calls as it can."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def __enter__(self) -> None:
        self._previous = sys.getprofile()
        sys.setprofile(self._hook)

    def __exit__(self, *exception: object) -> None:
        if hasattr(self._previous, "enable"):  # cProfile's hook is not a callable.
            self._previous.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(self._previous)


def on_new_extension(patches: Patches, notify: Callable[[], None]) -> None:
    """Calls `notify` after an import that adds to `extension_names`."""
    known = extension_names()

    def load(original: Callable[..., Any], *args: Any) -> None:
        nonlocal known
        original(*args)
        if (names := extension_names()) != known:
            known = names
            notify()

    patches.wrap(ExtensionFileLoader, "exec_module", load)


def is_from(extensions: frozenset[str], function: Any) -> bool:
    """Whether a built-in function belongs to one of the extensions, or to a submodule of one."""
    module = function.__module__ if extensions else None
    return module is not None and any(f"{module}.".startswith(f"{name}.") for name in extensions)


def _arguments_of(frame: FrameType) -> list[Any]:
    return tree_leaves(list(frame.f_locals.values()))


def _unwrapped(argument: Any) -> Any:
    """Returns the tensor inside a Triton descriptor or reinterpreted tensor, or else the argument."""
    return getattr(argument, "base", None) if type(argument).__module__.startswith("triton.") else argument


def _is_tritons(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("triton.")


class PointerEscapeWatcher:
    """A profile hook that calls `report(storage, reason)` before the storage can be written."""

    def __init__(
        self, report: Callable[[UntypedStorage, str], None], before_extension_call: Callable[[], None]
    ) -> None:
        self._report, self._before_extension_call = report, before_extension_call
        self._extensions = extension_names()
        self._callers: list[int] = []  # frames that are inside Function.apply

    def hook(self) -> Callable[[FrameType, str, Any], None]:
        return never_compiled(self._on_event)

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            if self._callers and id(frame.f_back) == self._callers[-1]:
                self._expose(_arguments_of(frame), CUSTOM_FUNCTION)
            elif frame.f_code.co_name in _TRITON_LAUNCHERS and _is_tritons(frame):
                self._expose([_unwrapped(item) for item in _arguments_of(frame)], TRITON)
        elif event != "return":
            name = getattr(callee, "__name__", None)
            if name == "apply" and isinstance(callee.__self__, torch.autograd.function.FunctionMeta):
                if event == "c_call":
                    self._callers.append(id(frame))
                elif self._callers:
                    self._callers.pop()
            # Within a custom Function, its arguments have been reported already.
            elif event == "c_call" and is_from(self._extensions, callee) and not in_custom_function():
                self._before_extension_call()

    def _expose(self, candidates: list[Any], reason: str) -> None:
        if torch.compiler.is_compiling():
            return
        for item in candidates:
            storages = storages_of(item) if isinstance(item, Tensor) else [item]
            for storage in storages:
                if isinstance(storage, UntypedStorage):
                    self._report(storage, reason)
