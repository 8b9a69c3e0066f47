"""Values, the recipes that make them again, and the replay itself.

    autograd ─▶ ValueView ─▶ LiveValue ─▶ storage                kept
                                   └──────▶ Recipe ─▶ ValueView …  dropped

Nothing points the other way, so reference counts free each value after its last reader.
`planning/kernels.py` models exactly this file; change them together.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from perfkit._torch.copy_on_write import is_copy_on_write
from perfkit._torch.dispatch import (
    count_dispatch_modes,
    has_function_mode,
    is_any_autocast_enabled,
    no_autocast,
    no_dispatch_modes,
    outside_vmap,
)
from perfkit._torch.tensors import DATA, no_dispatch, no_torch_function, version_of
from perfkit.core.rng import RandomState
from perfkit.core.storages import copy_of, dense, flat_view
from perfkit.core.trees import tensors_among
from perfkit.errors import PerfkitError
from perfkit.recompute.checksums import fingerprint

# Backward runs on a thread for each device, and a replay borrows process-wide random state.
_REPLAY_LOCK = threading.RLock()
_AS_IT_IS = nullcontext()
_NO_DATA = torch.empty(0, device="cpu")


def _gone() -> None:
    return None


class LiveValue:
    """One version of one storage."""

    # Defaults live on the class, because thousands are made in each step.
    alive: Callable[[], UntypedStorage | None] = staticmethod(_gone)  # while the user's code holds it
    cached = True  # stays when it is replayed on the way to another value
    is_original = True  # others can still write to its storage
    is_snapshot = False
    saved = False
    latest: UntypedStorage | None = None  # what autograd must read after a write through `.data`
    tensor: Tensor | None = None  # over `storage`, where one is at hand: it saves building a view
    order = 0
    name: Any = None

    def __init__(self, storage: UntypedStorage | None, nbytes: int, recipe: Recipe | None = None) -> None:
        self.storage, self.nbytes, self.recipe = storage, nbytes, recipe

    def keep(self, storage: UntypedStorage) -> None:
        self.storage, self.recipe, self.alive = storage, None, _gone

    def forget_original(self) -> None:
        self.alive, self.is_original, self.tensor = _gone, False, None


class ValueView:
    """A tensor, as a view of a value that may not be in memory."""

    __slots__ = (
        "dtype",
        "fingerprint",
        "offset",
        "saved",
        "shape",
        "stride",
        "value",
        "version",
        "witness",
        "wrapper",
    )

    saved: tuple[Any, int]  # where autograd saved it: the tensor, weakly, and the next node's number

    def __init__(
        self, value: LiveValue, tensor: Tensor, inner: Tensor, witness: Callable[[], Tensor | None]
    ) -> None:
        self.value, self.version = value, version_of(tensor)
        self.witness = witness  # gives a tensor with the same version counter, while there is one
        self.dtype, self.shape = inner.dtype, inner.shape
        self.stride, self.offset = inner.stride(), inner.storage_offset()
        self.fingerprint: object = None  # where code could write it through an old address
        self.wrapper = None
        if inner is not tensor:
            self.wrapper = type(tensor), tensor.__tensor_flatten__(), tensor.stride()  # type: ignore[attr-defined]

    def view(self, storage: UntypedStorage) -> Tensor:
        base = self.value.tensor
        if base is not None and base.dtype is self.dtype and base.untyped_storage() is storage:
            same = (
                base.shape == self.shape
                and base.stride() == self.stride
                and base.storage_offset() == self.offset
            )
            inner = base if same else base.as_strided(self.shape, self.stride, self.offset)
        else:
            inner = torch.empty(0, dtype=self.dtype, device=storage.device)
            inner.set_(storage, self.offset, self.shape, self.stride)
        if self.wrapper is None:
            return inner
        kind, ((name,), context), stride = self.wrapper
        return kind.__tensor_unflatten__({name: inner}, context, self.shape, stride)  # type: ignore[attr-defined]

    def read(self) -> Tensor:
        tensor = self._read()
        if self.fingerprint is not None:  # A copy is checked too, since a lazy one shares the old address.
            inner = tensor if self.wrapper is None else dense(tensor)
            if inner is not None and fingerprint(inner) != self.fingerprint:
                raise PerfkitError(
                    f"A tensor of shape {list(self.shape)} that recompute needs was written after forward "
                    "read it, through a NumPy array or an address that was taken before the step. No "
                    "optimizer step has used these gradients. Call numpy() or data_ptr() in the step that "
                    "writes, or write before forward or after backward."
                )
        return tensor

    def _read(self) -> Tensor:
        tensor, value = self.witness(), self.value
        if tensor is not None and tensor is value.tensor and version_of(tensor) == self.version:
            storage = tensor.untyped_storage()
            if storage is value.storage and storage.nbytes():
                return tensor
        return self.view(self.checked_storage())

    def checked_storage(self) -> UntypedStorage:
        value = self.value
        storage = value.storage if value.storage is not None else value.alive()
        assert storage is not None
        if value.is_original:
            witness = self.witness()
            is_newer = witness is not None and version_of(witness) != self.version
            # An unseen `unsqueeze_` counts as a version, but writes nothing.
            if (is_newer and not is_copy_on_write(flat_view(storage))) or storage.nbytes() < value.nbytes:
                raise PerfkitError(
                    f"A tensor of shape {list(self.shape)} that recompute needs was changed or freed between "
                    "forward and backward, where perfkit could not copy it first. Change it inside "
                    "training_step or after backward, or train without ActivationCheckpointing."
                )
        return storage


def lasting_witness(tensor: Tensor) -> Callable[[], Tensor]:
    """Keeps `tensor`'s version counter, and none of its memory."""
    with no_dispatch():
        witness = Tensor.detach(tensor)
        if type(tensor) is Tensor:  # Below Python dispatch, a wrapper's detached form has no data anyway.
            DATA.__set__(witness, _NO_DATA if tensor.is_cpu or tensor.is_cuda else tensor.new_empty(0))
    return lambda: witness


class Recipe:
    """A call whose tensors are `ValueView`s, unless they are its own."""

    target: ValueView | None = None  # what an in-place op writes; it is not among `args`
    fills: torch.device | None = None  # set when it writes all of the target, unread
    scratch: tuple[int, ...] = ()  # arguments that the op writes on the side
    random: RandomState | None = None

    def __init__(
        self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], sources: list[ValueView]
    ) -> None:
        self.func, self.args, self.kwargs, self.sources = func, args, kwargs, sources
        self.default_dtype = torch.get_default_dtype()

    def own_tensors(self) -> list[Tensor]:
        """Returns the operands that it alone holds, such as a packed mask."""
        return tensors_among((self.args, self.kwargs))

    def run(self, may_overwrite: bool = False) -> Tensor:
        """Runs the op again, and returns a plain tensor over its new storage."""
        args = [_resolve(argument) for argument in self.args]
        kwargs = self.kwargs and {name: _resolve(argument) for name, argument in self.kwargs.items()}
        for at in self.scratch:
            args[at] = None if args[at] is None else args[at].clone()
        if self.target is not None:
            args.insert(0, self._writable_target(self.target, may_overwrite))
        if self.random is None and self.default_dtype is torch.get_default_dtype():
            result = self.func(*args, **kwargs)
        else:
            with self._as_recorded():
                result = self.func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        return first if type(first) is Tensor else getattr(first, first.__tensor_flatten__()[0][0])

    def _writable_target(self, target: ValueView, may_overwrite: bool) -> Tensor:
        if self.fills is not None:
            return target.view(UntypedStorage(target.value.nbytes, device=self.fills))
        storage = target.checked_storage()
        return target.view(storage if may_overwrite else copy_of(storage))

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.random is not None:  # A batched backward pass forbids new draws, and this is an old one.
                stack.enter_context(outside_vmap())
                stack.enter_context(self.random.restored())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            yield


def _resolve(argument: Any) -> Any:
    if type(argument) is ValueView:
        return argument.read()
    if type(argument) is tuple:  # Only a list of tensors is recorded as a tuple.
        return [item.read() if type(item) is ValueView else item for item in argument]
    return argument


@contextmanager
def no_ambient_state() -> Iterator[None]:
    """Runs ops as they were recorded: with no gradients, autocast or modes."""
    with torch.no_grad(), no_autocast(), no_torch_function():
        if count_dispatch_modes():
            with no_dispatch_modes():
                yield
        else:
            yield


def _has_ambient_state() -> bool:
    return bool(
        torch.is_grad_enabled() or is_any_autocast_enabled() or count_dispatch_modes() or has_function_mode()
    )


def materialise(target: LiveValue, allowance: float | None = None) -> UntypedStorage:
    """Returns the value's storage, after replaying just the ops that it needs.

    Of the values made on the way, only the last `allowance` bytes stay, when that is given.
    """
    with _REPLAY_LOCK:
        storage = target.storage if target.storage is not None else target.alive()
        if storage is not None:
            return storage
        steps, uses = _missing(target)
        if allowance is not None:
            _ration(steps, allowance)
        target.cached = True
        with no_ambient_state() if _has_ambient_state() else _AS_IT_IS:
            while steps:
                (_replay_with_listeners if replay_listeners else _replay)(steps.pop(), uses)
        assert target.storage is not None
        return target.storage


def _missing(target: LiveValue) -> tuple[list[LiveValue], dict[LiveValue, int]]:
    """Returns what must be replayed, last first, and how often each of those is read on the way."""
    steps = [target]
    uses: dict[LiveValue, int] = {}
    for value in steps:
        assert value.recipe is not None
        for source in value.recipe.sources:
            needed = source.value
            if needed in uses:
                uses[needed] += 1
            elif needed.storage is None and needed.alive() is None:
                uses[needed] = 1
                steps.append(needed)
    steps.sort(key=lambda value: value.order, reverse=True)
    return steps, uses


def _ration(steps: list[LiveValue], allowance: float) -> None:
    for value in steps:
        allowance -= value.nbytes * value.saved
        value.cached = value.saved and allowance >= 0


# Each gives a context that surrounds the replay of one value. The profiler times replays this way.
replay_listeners: list[Callable[[LiveValue], AbstractContextManager[None]]] = []


def _replay_with_listeners(value: LiveValue, uses: dict[LiveValue, int]) -> None:
    with ExitStack() as contexts:
        for listener in replay_listeners:
            contexts.enter_context(listener(value))
        _replay(value, uses)


def _replay(value: LiveValue, uses: dict[LiveValue, int]) -> None:
    recipe = value.recipe
    assert recipe is not None
    overwritten = recipe.target.value if recipe.target else None
    may_overwrite = overwritten is not None and not overwritten.cached and uses.get(overwritten) == 1
    try:
        tensor = recipe.run(may_overwrite)
    finally:
        for source in recipe.sources:
            used = source.value
            if used in uses:
                uses[used] -= 1
                if not uses[used]:
                    del uses[used]
                    if not used.cached:
                        used.storage = used.tensor = None
    storage = tensor.untyped_storage()
    if storage.nbytes() != value.nbytes:
        raise PerfkitError(
            f"Recomputing {value.name} gave {storage.nbytes()} bytes in place of {value.nbytes}. "
            "Train without ActivationCheckpointing, and report this."
        )
    value.storage, value.tensor, value.is_original = storage, tensor, False
    if value.cached:
        value.recipe = None
