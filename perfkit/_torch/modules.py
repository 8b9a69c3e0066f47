"""The internals of modules and optimizers."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from perfkit._torch.release import private
from perfkit.patches import Patches

BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm")
NormWithStatistics = private("torch.nn.modules.batchnorm:_NormBase")
MODULE_CALL = nn.Module.__call__.__code__  # In its frames, the module is `self`.
BUFFERS = "_buffers"
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter(BUFFERS)  # its own, as the live table
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
hook_tables_of: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def moves_itself(module: nn.Module) -> bool:
    """Whether its `to` does more than a plain module's."""
    return type(module)._apply is not nn.Module._apply


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


REROUTED_CALL = "_compiled_call_impl"  # the attribute that `reroute_calls` sets


def reroute_calls(module: nn.Module, detour: Callable[..., Any]) -> Callable[[], Any]:
    """Makes each call of the module, its hooks included, `detour(call, args, kwargs)`. Returns the undo.

    It takes the place that `Module.compile` uses, which copies and pickles leave out.
    """
    attributes, compiled = vars(module), module._compiled_call_impl
    call = compiled or module._call_impl
    attributes["_compiled_call_impl"] = lambda *args, **kwargs: detour(call, args, kwargs)
    if compiled is None:
        return lambda: attributes.pop("_compiled_call_impl")
    return lambda: attributes.update(_compiled_call_impl=compiled)


def takes_hooks(optimizer: Any) -> bool:
    """False for a wrapper that never ran `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def hook_first_after_step(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def wrap_total_norm(patches: Patches, around: Callable[..., Any]) -> None:
    """Wraps the norm that `clip_grad_norm_` computes."""
    patches.wrap(torch.nn.utils.clip_grad, "_get_total_norm", around)


def wrap_overflow_check(patches: Patches, scaler: Any, around: Callable[..., Any]) -> None:
    """Wraps a `GradScaler`'s search for overflows, which returns a flag for each device."""
    patches.wrap(scaler, "_unscale_grads_", around)


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
