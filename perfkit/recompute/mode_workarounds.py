"""Works around the few results that a dispatch mode changes merely by being there.

torch takes any mode for a tensor subclass, and some composite ops then choose other kernels. A mode's
handler also runs with autocast off, which matters to ops that call other ops. The lists below come
from running torch's own op samples with and without a mode (`tests/recompute/test_transparency.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from perfkit._torch import dispatch
from perfkit.recompute.ops import OpInfo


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
ALL_OPS = frozenset((*_OTHER_KERNEL_WHEN, *dispatch.OPS_THAT_CALL_OPS))
RARE_OPS = ALL_OPS - {"matmul"}  # These cost nothing to a model that does not use them.
_installed: set[str] = set()


def are_all_installed() -> bool:
    return _installed == ALL_OPS


@contextmanager
def with_workarounds(
    names: Collection[str], pause: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Runs the named ops under `pause`, which lifts the mode, where the mode would change them."""

    def composite(op: Any, differs: Callable[..., bool], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return op.decompose(*args, **kwargs)
        if not differs(*args, **kwargs):
            return dispatch.run_composite(op, *args, **kwargs)
        with pause():
            return dispatch.run_composite(op, *args, **kwargs)

    names = set(names) - _installed
    if not names:
        yield
        return
    with dispatch.aten_overrides() as library:
        for name in names:
            if name in _OTHER_KERNEL_WHEN:
                kernel = functools.partial(composite, dispatch.aten_op(name), _OTHER_KERNEL_WHEN[name])
                for backend in ("AutogradCPU", "AutogradCUDA"):
                    library.impl(name, kernel, backend)
            else:
                dispatch.wrap_under_autocast(library, name, pause)
        _installed.update(names)
        try:
            yield
        finally:
            _installed.difference_update(names)


def as_without_a_mode(info: OpInfo, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `run`, with the workaround that this op needs, if any."""

    def with_the_callers_autocast(*args: Any, **kwargs: Any) -> Any:
        with dispatch.callers_autocast(info.func):
            return run(*args, **kwargs)

    def counting_writes(*args: Any, **kwargs: Any) -> Any:
        # Under a mode these leave the version counter alone, which would silence autograd's own check.
        result = run(*args, **kwargs)
        torch.autograd.graph.increment_version(list(info.written(args, kwargs)))
        return result

    if not info.is_aten:
        return with_the_callers_autocast
    return counting_writes if info.writes and info.name.startswith("_foreach_") else run
