"""Drives torch.compile's own `activation_memory_budget`, because perfkit cannot see inside compiled code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

from perfkit.runtime.patches import Patches

Function = TypeVar("Function", bound=Callable[..., Any])
LEAST = 0.01  # At 0 the partitioner saves inputs alone, and draws random numbers again in backward.


def is_compiled(model: nn.Module) -> bool:
    """True where a module, or one of its methods, went through `torch.compile`."""
    for module in model.modules():
        members = (
            *vars(module).values(),
            *(getattr(module, name, None) for name in ("forward", "training_step")),
        )
        if any(callable(m) and not isinstance(m, nn.Module) and _is_compiled_function(m) for m in members):
            return True
    return False


def _is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(
        function, "_torchdynamo_disable", False
    )


def never_compiled(function: Function) -> Function:
    """Dynamo leaves it and its callees alone. `torch.compiler.disable` would add a wrapper to each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def users_budget() -> float:
    from torch._functorch import config

    return float(config.activation_memory_budget)


def forget_compiled_code() -> None:
    """Compiled code keeps the budget it was compiled under."""
    torch._dynamo.reset_code_caches()


@contextmanager
def compiler_budget(budget: float) -> Iterator[None]:
    from torch._functorch import config, partitioners

    patches = Patches()
    patches.wrap(partitioners, "choose_saved_values_set", _saving_random_draws)
    # The cache could hold this graph as it is partitioned without that patch.
    with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        try:
            yield
        finally:
            patches.undo()


def _saving_random_draws(choose: Callable[..., Any], graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
    """Below a budget of 1 the partitioner may redraw a dropout mask, which silently spoils gradients."""
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return choose(graph, *args, **kwargs)
