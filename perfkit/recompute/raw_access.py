"""Tells the tapes, at every step, when code reaches a tensor's memory without the dispatcher.

A dispatch mode sees neither `tensor.data = ...` nor a write through `numpy()`, DLPack or `data_ptr()`. So
those members of `Tensor` are wrapped, which costs nothing to a step that does not use them.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.autograd import in_backward, in_custom_function
from perfkit._torch.compiler import never_compiled
from perfkit._torch.copy_on_write import is_copy_on_write
from perfkit._torch.tensors import DATA, address_of, no_dispatch, no_torch_function
from perfkit.core.storages import dense, storages_of

_HANDS_OUT_MEMORY: tuple[tuple[type, str], ...] = (
    (Tensor, "data_ptr"),
    (Tensor, "numpy"),
    (Tensor, "__dlpack__"),
    (UntypedStorage, "data_ptr"),
)


class RawAccessListener(Protocol):
    """What a tape must offer to be told of raw access."""

    def before_unseen_write(self, storage: UntypedStorage, may_come_later: bool) -> None: ...
    def before_new_data(self, tensor: Tensor) -> None: ...
    def before_lazy_copy(self) -> None: ...


# A tape listens for as long as its graph lives.
listeners: weakref.WeakSet[RawAccessListener] = weakref.WeakSet()
observers: list[Callable[[UntypedStorage], None]] = []  # of what the user's code reaches, `.data` included
handed_out: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # whose address a user's code may still hold
_ONLY_READ = ("torch.", "safetensors.", "transformers.", "perfkit.")  # They take addresses to save weights.
_NOT_THE_USERS = ("torch.", "perfkit.", "pytorch_lightning.", "lightning.", "lightning_fabric.")
_users = 0
_replaced: dict[tuple[type, str], Any] = {}


@contextmanager
def watched() -> Iterator[None]:
    """Wraps `Tensor`'s members. Enter it once a fit, since each change empties Python's caches."""
    global _users
    _users += 1
    try:
        if _users == 1:
            members = {place: _announcing(getattr(*place)) for place in _HANDS_OUT_MEMORY}
            members[Tensor, "data"] = property(_get_data, _set_data)
            members[Tensor, "record_stream"] = _with_memory_of_its_own(Tensor.record_stream)
            for (owner, name), member in members.items():
                _replaced[owner, name] = vars(owner).get(name)
                setattr(owner, name, member)
        yield
    finally:
        _users -= 1
        while not _users and _replaced:
            (owner, name), member = _replaced.popitem()
            delattr(owner, name) if member is None else setattr(owner, name, member)


def before_lazy_copy() -> None:
    """Call it before such a copy inside a step, which would hide from the tapes that a tensor was written."""
    for listener in list(listeners):
        listener.before_lazy_copy()


def _announce(target: Tensor | UntypedStorage, may_come_later: bool) -> None:
    if listeners and not torch.compiler.is_compiling():
        with no_torch_function(), no_dispatch():
            for storage in storages_of(target) if isinstance(target, Tensor) else [target]:
                for listener in list(listeners):
                    listener.before_unseen_write(storage, may_come_later)


def _show_to_observers(target: Tensor | UntypedStorage) -> None:
    """Call it straight from the member that the user's code has used."""
    if observers and not torch.compiler.is_compiling():
        caller = sys._getframe(2).f_globals.get("__name__", "")
        # `Tensor.__array__` and DLPack reach it on the user's behalf.
        if not caller.startswith(_NOT_THE_USERS) or caller in ("torch._tensor", "torch.utils.dlpack"):
            with no_torch_function(), no_dispatch():
                for storage in storages_of(target) if isinstance(target, Tensor) else [target]:
                    for observer in list(observers):
                        observer(storage)


def _announcing(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def announcing(target: Any, *args: Any, **kwargs: Any) -> Any:
        _show_to_observers(target)
        # An address that a custom Function takes serves that call's kernels.
        _announce(target, may_come_later := not in_custom_function())
        if may_come_later and not sys._getframe(1).f_globals.get("__name__", "").startswith(_ONLY_READ):
            with no_torch_function():
                handed_out.update(storages_of(target) if isinstance(target, Tensor) else [target])
        return method(target, *args, **kwargs)

    return never_compiled(announcing)


def _with_memory_of_its_own(record_stream: Callable[..., Any]) -> Any:
    """Ends copy-on-write first, because CUDA's allocator ignores `record_stream` on such a storage."""

    @functools.wraps(record_stream)
    def recording(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and dense(tensor) is tensor and is_copy_on_write(tensor):
            torch.cuda.synchronize(tensor.device)  # Any stream may be using the old memory, or the new.
            address_of(tensor.untyped_storage())
            torch.cuda.synchronize(tensor.device)
        return record_stream(tensor, *args, **kwargs)

    return recording


@never_compiled
def _get_data(tensor: Tensor) -> Tensor:
    _show_to_observers(tensor)
    if in_backward():  # No mode is on there, and a write through `.data` leaves the version alone.
        _announce(tensor, may_come_later=False)
    return DATA.__get__(tensor)


@never_compiled
def _set_data(tensor: Tensor, data: Tensor) -> None:
    _show_to_observers(tensor)
    if not isinstance(tensor, nn.Parameter):  # Autograd is given those themselves.
        for listener in list(listeners):
            listener.before_new_data(tensor)
    DATA.__set__(tensor, data)
