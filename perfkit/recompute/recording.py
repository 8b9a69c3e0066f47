"""Puts a tape under a running step: the dispatch mode, the saved-tensor hooks, and when each is off."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from perfkit._torch.autograd import in_func_transform, wrap_backward
from perfkit._torch.compiler import never_compiled
from perfkit._torch.dispatch import DispatchMode, OpOverload, TransparentMode, dispatch_modes
from perfkit._torch.modules import is_compiled, reroute_calls
from perfkit._torch.tensors import no_torch_function
from perfkit.core.saved_hooks import lift_for_transforms
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_among
from perfkit.patches import Patches
from perfkit.recompute import mode_workarounds, ops, pointer_escapes, raw_access
from perfkit.recompute.tape import Tape


class _RecordingMode(TransparentMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._routes: dict[int, Callable[..., Any]] = {}  # by id, because an op's hash is a Python call

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = self._routes.get(id(func)) or self._find_route(func)
        return route(*args, **kwargs) if kwargs else route(*args)

    def _find_route(self, func: Any) -> Callable[..., Any]:
        if not isinstance(func, OpOverload):
            return functools.partial(self._run_higher_order, func)
        info = ops.describe(func)
        route = (
            info.call if info.is_view else mode_workarounds.as_without_a_mode(info, self._tape.route(info))
        )
        if info.may_write_any:
            route = functools.partial(self._run_undeclared, route)
        self._routes[id(func)] = route
        return route

    def _run_undeclared(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for storage in distinct_storages(tensors_among((args, kwargs))):
            self._tape.before_unseen_write(storage, may_come_later=False)
        return run(*args, **kwargs)

    def _run_higher_order(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tape.before_write(tensors_among((args, kwargs)))  # It runs code that is not seen.
        return func(*args, **kwargs)


# For each running fit, the workarounds that stay from one recorded step to the next. torch leaks a little
# with each registration of a kernel.
_between_steps: list[ExitStack] = []


@contextmanager
def ready_for_any_step() -> Iterator[None]:
    """Installs, for a whole fit, what a step needs once it begins to use a rare op or raw memory."""
    with mode_workarounds.with_workarounds(mode_workarounds.RARE_OPS, pause_recording), raw_access.watched():
        _between_steps.append(stack := ExitStack())
        try:
            yield
        finally:
            _between_steps.remove(stack)
            stack.close()


def before_unrecorded_step() -> None:
    """Removes the workarounds that would cost such a step host time."""
    if _between_steps and not dispatch_modes():
        _between_steps[-1].close()


def with_forwards_kernels() -> AbstractContextManager[Any]:
    """Keeps backward on forward's thread where cuDNN has chosen kernels, as a replay needs the same ones."""
    is_searched = torch.cuda.is_initialized() and torch.backends.cudnn.benchmark
    return torch.autograd.set_multithreading_enabled(False) if is_searched else nullcontext()


class TapeRecorder:
    """Shows a tape each op from `start` to `stop`, except while switched off and in backward."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._mode = _RecordingMode(tape)
        # At a graph break, Dynamo would try to compile the hooks.
        self._hooks = torch.autograd.graph.saved_tensors_hooks(
            never_compiled(tape.pack), never_compiled(tape.unpack)
        )
        self._installed = ExitStack()
        self._thread = threading.get_ident()
        self._on: ExitStack | None = None
        self._unwatched: str | None = None  # the module for whose call the mode is lifted

    def start(self) -> None:
        patches = Patches()
        self._installed.callback(self.tape.close)
        self._installed.callback(patches.undo)
        self._installed.enter_context(raw_access.watched())
        if not mode_workarounds.are_all_installed():
            owner = _between_steps[-1] if _between_steps else self._installed
            owner.enter_context(mode_workarounds.with_workarounds(mode_workarounds.ALL_OPS, pause_recording))
        wrap_backward(patches, self._run_backward)
        lift_for_transforms(self._hooks, patches)
        pointer_escapes.on_new_extension(patches, self._watch_new_extension)
        for path, module in self.tape.unwatched_modules().items() if _is_on_the_default_stream() else ():
            if not is_compiled(module):
                self._installed.callback(reroute_calls(module, functools.partial(self._call_unwatched, path)))
        self._switch(on=True)

    def stop(self) -> None:
        self._switch(on=False)
        self._installed.close()

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        was_on = self._on is not None
        self._switch(on)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, on: bool) -> None:
        self._watch_again()
        if on and self._on is None:
            self._on = ExitStack()
            self._on.enter_context(self._mode)
            self._on.enter_context(self._hooks)
            self._on.enter_context(self.tape.while_recording())
        elif not on and self._on is not None:
            stack, self._on = self._on, None
            stack.close()

    def _call_unwatched(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a module in which the plan drops nothing, with the mode lifted."""
        if torch.compiler.is_compiling() or dispatch_modes() != [self._mode] or in_func_transform():
            return call(*args, **kwargs)
        try:
            self._stop_watching(path)
            return call(*args, **kwargs)
        finally:
            self._watch_again()

    @never_compiled
    def _stop_watching(self, path: str) -> None:
        DispatchMode.__exit__(self._mode, None, None, None)
        try:
            with no_torch_function(), torch.set_grad_enabled(False):
                self._unwatched = path if self.tape.begin_unwatched(path) else None
        finally:
            if self._unwatched is None:
                DispatchMode.__enter__(self._mode)

    @never_compiled
    def _watch_again(self) -> None:
        if (path := self._unwatched) is not None:
            self._unwatched = None
            DispatchMode.__enter__(self._mode)
            self.tape.end_unwatched(path)

    def _watch_new_extension(self) -> None:
        """Starts watching the calls of a C++ extension that the step itself has imported."""
        if threading.get_ident() == self._thread and self._on is not None:
            self.tape.before_extension_call()  # A custom Function that has begun may call it.
            self._on.enter_context(self.tape.while_recording())

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or self._on is None:
            return run(roots, *args, **kwargs)
        # The hooks stay: what `create_graph=True` saves is kept, and the user's own hooks may lie above.
        with _without(self._mode), self.tape.in_backward(roots), with_forwards_kernels():
            return run(roots, *args, **kwargs)


def _is_on_the_default_stream() -> bool:
    """Whether a copy on write, which CUDA makes on that stream, would be in order with the step's kernels."""
    return not torch.cuda.is_initialized() or torch.cuda.current_stream() == torch.cuda.default_stream()


@contextmanager
def _without(mode: DispatchMode) -> Iterator[None]:
    """Lifts the mode. In backward it would make torch choose other formulas, and raise the peak."""
    stack = dispatch_modes()
    lifted = stack[stack.index(mode) :] if mode in stack else []
    _swap(lifted, lifted[1:])
    try:
        yield
    finally:
        _swap(lifted[1:], lifted)


def _swap(top: list[DispatchMode], new_top: list[DispatchMode]) -> None:
    for mode in reversed(top):
        DispatchMode.__exit__(mode, None, None, None)
    for mode in new_top:
        DispatchMode.__enter__(mode)


@contextmanager
def pause_recording() -> Iterator[None]:
    """Lifts any recording's mode for a while. What is made meanwhile is kept."""
    with ExitStack() as stack:
        for mode in dispatch_modes():
            if isinstance(mode, _RecordingMode):
                stack.enter_context(_without(mode))
        yield
