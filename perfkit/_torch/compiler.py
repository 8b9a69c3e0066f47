"""The internals of `torch.compile`. Most are looked up at the call, since they are slow to import."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from perfkit._torch.release import RELEASE
from perfkit.patches import Patches

MODULE = "torch._dynamo"  # Every optimizer imports it.
Function = TypeVar("Function", bound=Callable[..., Any])


def is_loaded() -> bool:
    """Whether Dynamo has been imported. If not, nothing has been compiled."""
    return MODULE in sys.modules


def is_compilers_own(kind: type) -> bool:
    return kind.__module__.startswith(MODULE)


def is_compiled_function(function: Any) -> bool:
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not getattr(function, "_torchdynamo_disable", False)


def never_compiled(function: Function) -> Function:
    """Makes Dynamo skip a function and its callees, without the wrapper of `torch.compiler.disable`."""
    with suppress(AttributeError, TypeError):  # This runs at import. The contract check refuses later.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compile_apart(module: torch.nn.Module) -> Any:
    """Compiles for fixed shapes. Earlier compilations of the same code do not use up its recompile limit."""
    options: dict[str, Any] = {"isolate_recompiles": True} if RELEASE >= (2, 13) else {}
    compiled: Any = torch.compile(module, dynamic=False, **options)
    if not options:
        limit = torch._dynamo.config.accumulated_recompile_limit
        compiled.forward = torch._dynamo.config.patch(recompile_limit=limit)(compiled.forward)
    return compiled


def forget_compiled_code() -> None:
    """Clears Dynamo's caches, because compiled code keeps the budget that it was compiled under."""
    torch._dynamo.reset_code_caches()


@contextmanager
def on_compiling(callback: Callable[..., None]) -> Iterator[None]:
    from torch._dynamo import callback_handler

    callback_handler.register_start_callback(callback)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has done so.
            callback_handler.remove_start_callback(callback)


def compiles_backward() -> bool:
    from torch._dynamo import compiled_autograd

    return compiled_autograd.compiled_autograd_enabled


def memory_budget() -> float:
    from torch._functorch import config

    return float(config.activation_memory_budget)


@contextmanager
def partitioning(budget: float, choose_saved: Callable[..., Any]) -> Iterator[None]:
    """Compiles under the budget. `choose_saved(original, graph, ...)` wraps the choice of what to save."""
    from torch._functorch import config, partitioners

    patches = Patches()
    patches.wrap(partitioners, "choose_saved_values_set", choose_saved)
    # The cache could hold this graph as it is partitioned without that patch.
    with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        try:
            yield
        finally:
            patches.undo()
