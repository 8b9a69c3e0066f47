"""Puts a tape under a running step: the dispatch mode, the saved-tensor hooks, and when each is off."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from perfkit.runtime.compiler_budget import never_compiled
from perfkit.runtime.patches import Patches
from perfkit.runtime.recompute import ops, transparency
from perfkit.runtime.recompute.tape import Tape


class _RecordingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._routes: dict[int, Callable[..., Any]] = {}  # by id, because an op's hash is a Python call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise compiled code would silently run eagerly.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that at no cost for each call.

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        route = self._routes.get(id(func)) or self._find_route(func)
        return route(*args, **kwargs) if kwargs else route(*args)

    def _find_route(self, func: Any) -> Callable[..., Any]:
        if not isinstance(func, torch._ops.OpOverload):
            return functools.partial(self._run_higher_order, func)
        info = ops.describe(func)
        route = info.call if info.is_view else transparency.as_without_a_mode(info, self._tape.route(info))
        self._routes[id(func)] = route
        return route

    def _run_higher_order(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tape.before_write(ops.operands(args, kwargs))  # It runs code that is not seen.
        return func(*args, **kwargs)


def rare_ops_mended() -> AbstractContextManager[None]:
    """For a whole fit, since a step may begin to use one of them at any time."""
    return transparency.mended(transparency.RARE_OPS, unseen, set())


class Recording:
    """Active from `start` to `stop`, except while switched off and in any backward pass."""

    def __init__(self, tape: Tape, mends: Collection[str] = ()) -> None:
        self.tape = tape
        self.mends_used: set[str] = set()
        self._mends = mends
        self._mode = _RecordingMode(tape)
        # At a graph break, Dynamo would try to compile the hooks.
        self._hooks = torch.autograd.graph.saved_tensors_hooks(
            never_compiled(tape.pack), never_compiled(tape.unpack)
        )
        self._installed = ExitStack()
        self._thread = threading.get_ident()
        self._on: ExitStack | None = None

    def start(self) -> None:
        patches = Patches()
        self._installed.callback(self.tape.close)
        self._installed.callback(patches.undo)
        self._installed.enter_context(transparency.mended(self._mends, unseen, self.mends_used))
        # Every backward pass goes through here: Lightning's, `loss.backward()` and `autograd.grad`.
        patches.wrap(torch.autograd, "_engine_run_backward", self._run_backward)
        patches.wrap(torch.autograd.graph, "disable_saved_tensors_hooks", self._without_hooks)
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
        if on and self._on is None:
            self._on = ExitStack()
            self._on.enter_context(self._mode)
            self._on.enter_context(self._hooks)
            self._on.enter_context(self.tape.while_recording())
        elif not on and self._on is not None:
            stack, self._on = self._on, None
            stack.close()

    @contextmanager
    def _without_hooks(self, disable: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        """`torch.func` refuses to run under saved-tensor hooks, so what it saves is kept."""
        top = torch._C._autograd._top_saved_tensors_default_hooks(True)
        with ExitStack() as stack:
            if top is not None and top[0] is self._hooks.pack_hook:
                self._hooks.__exit__()
                stack.callback(self._hooks.__enter__)
            stack.enter_context(disable(*args, **kwargs))
            yield

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or self._on is None:
            return run(roots, *args, **kwargs)
        # The hooks stay: what `create_graph=True` saves is kept, and the user's own hooks may lie above.
        with _without(self._mode), self.tape.in_backward(roots), ExitStack() as stack:
            if torch.cuda.is_initialized() and torch.backends.cudnn.benchmark:
                # cuDNN remembers its choice of kernel for each thread, and a replay needs forward's.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            return run(roots, *args, **kwargs)


@contextmanager
def _without(mode: TorchDispatchMode) -> Iterator[None]:
    """A mode in backward makes torch choose other formulas, and raises the peak."""
    stack = _get_current_dispatch_mode_stack()
    lifted = stack[stack.index(mode) :] if mode in stack else []
    _swap(lifted, lifted[1:])
    try:
        yield
    finally:
        _swap(lifted[1:], lifted)


def _swap(top: list[TorchDispatchMode], new_top: list[TorchDispatchMode]) -> None:
    for mode in reversed(top):
        TorchDispatchMode.__exit__(mode, None, None, None)
    for mode in new_top:
        TorchDispatchMode.__enter__(mode)


@contextmanager
def unseen() -> Iterator[None]:
    """Lifts any recording's mode for a while. What is made meanwhile is kept."""
    with ExitStack() as stack:
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, _RecordingMode):
                stack.enter_context(_without(mode))
        yield
