"""The internals of `torch.optim`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from perfkit._torch.release import private

_GLOBAL_BEFORE = private("torch.optim.optimizer:_global_optimizer_pre_hooks")
_GLOBAL_AFTER = private("torch.optim.optimizer:_global_optimizer_post_hooks")


def has_step_hooks(optimizer: Optimizer, counts: Callable[[Any], bool]) -> bool:
    """Whether a hook that `counts` runs before or after the optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any(counts(hook) for table in (*own, _GLOBAL_BEFORE, _GLOBAL_AFTER) for hook in table.values())


def step_below_hooks(optimizer: Optimizer) -> Callable[[Optimizer], Any]:
    """Returns the `step` of one of torch's optimizers, which then calls no hook and tells no scheduler."""
    return type(optimizer).step.__wrapped__  # type: ignore[attr-defined]
