"""The internals of the dispatcher: modes, keys, and ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.release import private

DispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode")
dispatch_modes = private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
count_dispatch_modes = private("torch._C:_len_torch_dispatch_stack")
no_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes")

function_modes = private("torch.overrides:_get_current_function_mode_stack")
top_function_mode = private("torch.overrides:_get_current_function_mode")
has_function_mode = private("torch._C:_is_torch_function_mode_enabled")
pop_function_mode = private("torch.overrides:_pop_mode")
push_function_mode = private("torch.overrides:_push_mode")
without_top_function_mode = private("torch.overrides:_pop_mode_temporarily")

no_autocast = private("torch._C:_DisableAutocast")
is_any_autocast_enabled = private("torch._C:_is_any_autocast_enabled")

OpOverload = private("torch._ops:OpOverload")
schema_of: Callable[[Any], Any] = attrgetter("_schema")

_Key = private("torch._C:DispatchKey")
_set_excluded = private("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
# Their kernels call other ops, which must find autocast on. An older torch lacks some.
OPS_THAT_CALL_OPS = tuple(
    name
    for name in (
        *("_trilinear", "affine_grid_generator", "_euclidean_dist"),
        *("linalg_matrix_exp", "linalg_pinv.atol_rtol_tensor", "linalg_polar"),
        *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
    )
    if hasattr(torch.ops.aten, name.partition(".")[0])
)


class TransparentMode(DispatchMode):
    """A dispatch mode under which compiled code and higher-order ops run as they would without it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise compiled code would silently run eagerly.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that at no cost for each call.


@functools.cache
def _key(name: str) -> Any:
    return torch._C._parse_dispatch_key(name)


def outside_vmap() -> AbstractContextManager[None]:
    """Allows random ops, which a batched backward pass forbids."""
    return _set_excluded(_key("VmapMode"), True)


def sharing_version_counters() -> AbstractContextManager[None]:
    """Gives a view its base's version counter, which a mode's handler runs too low for."""
    return _set_excluded(_Key.ADInplaceOrView, False)


@contextmanager
def callers_autocast(op: Any) -> Iterator[None]:
    """In a mode's handler, switches autocast back on for the ops that `op` calls."""
    with ExitStack() as stack:
        for key in map(_key, _AUTOCAST_KEYS):
            with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
                was_off = torch._C._dispatch_tls_is_dispatch_key_excluded(key)
            if not was_off and not op.has_kernel_for_dispatch_key(key):
                stack.enter_context(_set_excluded(key, False))
        yield


def aten_op(name: str) -> Any:
    """Returns the op "add.Tensor", or the default overload of "relu"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def binding_of(name: str) -> Callable[..., Any]:
    """Returns the op's own Python binding, which parses arguments much faster than `torch.ops`."""
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C.TensorBase, name)


def unwrapped(op: Any) -> Callable[..., Any]:
    """Returns the op, without the Python call around it."""
    return op._op if type(op) is OpOverload else op


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def aten_overrides() -> AbstractContextManager[torch.library.Library]:
    """Returns a library whose kernels are removed at the end."""
    return torch.library._scoped_library("aten", "IMPL")


def wrap_under_autocast(
    library: torch.library.Library, name: str, around: Callable[[], AbstractContextManager[Any]]
) -> None:
    """Under autocast, runs the op inside `around()`, unless autocast has a rule for it."""
    op = aten_op(name)

    def kernel(key: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with around():
            keys = keys.remove(key)
            if not count_dispatch_modes() and not any(map(_dispatches_in_python, args)):
                keys = keys.remove(_Key.Python)
            return op.redispatch(keys, *args, **kwargs)

    for key in map(_key, _AUTOCAST_KEYS):
        if not op.has_kernel_for_dispatch_key(key):
            library.impl(name, functools.partial(kernel, key), key.name, with_keyset=True)


def _dispatches_in_python(argument: Any) -> bool:
    return isinstance(argument, Tensor) and torch._C._dispatch_keys(argument).has(_Key.Python)
