"""Refuses a collective in the user's step, which only some stages would reach."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from perfkit._torch.distributed import collective_methods
from perfkit.errors import PerfkitError
from perfkit.patches import Patches


def guard_collectives(patches: Patches, is_forbidden: Callable[[], bool]) -> None:
    """Every collective of `torch.distributed` ends in a method of the process group."""

    def guarded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_forbidden():
            raise collective_error(_called_name())
        return original(*args, **kwargs)

    for method in collective_methods():
        patches.wrap(dist.ProcessGroup, method, guarded)


def _called_name() -> str:
    """The outermost function of `torch.distributed` that leads here."""
    frame: Any = sys._getframe(3)
    name = "a process group's method"
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "perfkit.")):
        if frame.f_globals["__name__"].endswith("distributed_c10d") and frame.f_code.co_name[0] != "_":
            name = f"torch.distributed.{frame.f_code.co_name}"
        frame = frame.f_back
    return name


def collective_error(name: str) -> PerfkitError:
    return PerfkitError(
        f"training_step runs a collective ({name}). Under PipelineStrategy the ranks are stages of one model "
        "and not copies of it, so there is nothing to gather or reduce, and the call would hang. "
        "Leave it out."
    )
