"""Mends the few results that a dispatch mode changes merely by being there.

torch takes any mode for a tensor subclass, and some composite ops then choose other kernels. A mode's
handler also runs with autocast off, which matters to ops that call other ops. The lists below come
from running torch's own op samples with and without a mode (`tests/recompute/test_transparency.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from perfkit.runtime.recompute.ops import OpInfo

_AUTOCAST_KEYS = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)


def _broadcasts_a_constant(left: Tensor, right: Tensor) -> bool:
    if left.dim() != 3 or right.dim() != 3 or left.size(0) == right.size(0):
        return False
    return not (left if left.size(0) == 1 else right).requires_grad


def _needs_no_vectors(matrix: Tensor, *_: Any, **__: Any) -> bool:
    return not (matrix.requires_grad and torch.is_grad_enabled())


_OTHER_KERNEL_WHEN: dict[str, Callable[..., bool]] = {
    "matmul": _broadcasts_a_constant,
    "linalg_svdvals": _needs_no_vectors,
    "linalg_eigvalsh": _needs_no_vectors,
}
_CALL_OTHER_OPS = (
    *("_trilinear", "affine_grid_generator", "_euclidean_dist"),
    *("linalg_matrix_exp", "linalg_pinv.atol_rtol_tensor", "linalg_polar"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
)
ALL_MENDS = frozenset((*_OTHER_KERNEL_WHEN, *_CALL_OTHER_OPS))
RARE_OPS = ALL_MENDS - {"matmul"}  # Mending these costs nothing to a model that does not use them.
_installed: set[str] = set()


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextmanager
def mended(
    names: Collection[str], unseen: Callable[[], AbstractContextManager[Any]], used: set[str]
) -> Iterator[None]:
    """Runs the named ops `unseen` by the mode where it would matter, and adds those to `used`."""

    def composite(name: str, *args: Any, **kwargs: Any) -> Any:
        op = _overload(name)
        if torch.compiler.is_compiling():
            return op.decompose(*args, **kwargs)
        with ExitStack() as stack:
            if _OTHER_KERNEL_WHEN[name](*args, **kwargs):
                used.add(name)
                stack.enter_context(unseen())
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def under_autocast(name: str, key: DispatchKey, keys: Any, *args: Any, **kwargs: Any) -> Any:
        used.add(name)
        with unseen():
            keys = keys.remove(key)
            if not torch._C._len_torch_dispatch_stack() and not any(map(_dispatches_in_python, args)):
                keys = keys.remove(DispatchKey.Python)
            return _overload(name).redispatch(keys, *args, **kwargs)

    names = set(names) - _installed
    if not names:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            if name in _OTHER_KERNEL_WHEN:
                for backend in ("AutogradCPU", "AutogradCUDA"):
                    library.impl(name, functools.partial(composite, name), backend)
                continue
            for key in _AUTOCAST_KEYS:
                if not _overload(name).has_kernel_for_dispatch_key(key):
                    kernel = functools.partial(under_autocast, name, key)
                    library.impl(name, kernel, key.name, with_keyset=True)
        _installed.update(names)
        try:
            yield
        finally:
            _installed.difference_update(names)


def _dispatches_in_python(argument: Any) -> bool:
    return isinstance(argument, Tensor) and torch._C._dispatch_keys(argument).has(DispatchKey.Python)


def as_without_a_mode(info: OpInfo, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, mended for the op where that is needed."""

    def with_the_callers_autocast(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for key in _AUTOCAST_KEYS:
                with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
                    was_off = torch._C._dispatch_tls_is_dispatch_key_excluded(key)
                if not was_off and not info.func.has_kernel_for_dispatch_key(key):
                    stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            return run(*args, **kwargs)

    def counting_writes(*args: Any, **kwargs: Any) -> Any:
        # Under a mode these leave `_version` alone, which would silence autograd's own check.
        result = run(*args, **kwargs)
        torch.autograd.graph.increment_version(list(info.written(args, kwargs)))
        return result

    if not info.is_aten:
        return with_the_callers_autocast
    return counting_writes if info.writes and info.name.startswith("_foreach_") else run
