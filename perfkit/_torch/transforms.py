"""The internals of `torch.func`."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from perfkit._torch.autograd import in_func_transform
from perfkit._torch.release import private

_clear_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_MODULES = ("torch._functorch.apis", "torch._functorch.eager_transforms")
_NAMES = (
    "vmap",
    "grad",
    "grad_and_value",
    "vjp",
    "jvp",
    "jacrev",
    "jacfwd",
    "hessian",
    "linearize",
    "functionalize",
)


def may_be_transformed() -> bool:
    """Whether a `torch.func` transform may be running. It is a cheap test.

    Tracing and forward-mode differentiation count too, because `linearize` consists of nothing else.
    """
    return in_func_transform() or forward_ad._current_level >= 0 or _tracing_mode() is not None


def _tracing_mode() -> Any:
    keys = torch._C._TorchDispatchModeKey
    return torch._C._get_dispatch_mode(keys.FAKE) or torch._C._get_dispatch_mode(keys.PROXY)


def running_transforms() -> list[str]:
    """Returns the names of the transforms on Python's stack, outermost first."""
    frame: Any = sys._getframe(1)
    names = []
    while frame is not None:
        if frame.f_globals.get("__name__") in _MODULES:
            name = frame.f_code.co_qualname.partition(".")[0]
            names += ["vjp"] if name == "_vjp_with_argnums" else [name] if name in _NAMES else []
        frame = frame.f_back
    # `hessian` has no frame of its own, and `jacrev` has one of `vjp`.
    return (
        " ".join(reversed(names)).replace("jacrev vjp", "jacrev").replace("jacfwd jacrev", "hessian").split()
    )


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspends the running transforms, for work on tensors that none of them has wrapped."""
    return _clear_transforms() if in_func_transform() else nullcontext()
