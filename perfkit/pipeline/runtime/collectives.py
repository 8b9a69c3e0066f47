"""Refuses a collective in the user's step that cannot be run over the replicas."""

from __future__ import annotations

import sys
from typing import Any

from perfkit.core.source_lines import refuse_call
from perfkit.errors import PerfkitError


def called_name() -> str:
    """The outermost function of `torch.distributed` that leads here."""
    frame: Any = sys._getframe(1)
    name = "a process group's method"
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "perfkit.")):
        if frame.f_globals["__name__"].endswith("distributed_c10d") and frame.f_code.co_name[0] != "_":
            name = f"torch.distributed.{frame.f_code.co_name}"
        frame = frame.f_back
    return name


def collective_error(name: str) -> PerfkitError:
    return refuse_call(
        f"training_step runs a collective ({name}). Under PipelineStrategy the ranks are stages of one "
        "model, so it would hang. Use all_reduce, all_gather, broadcast or their like from "
        "torch.distributed, on the default group: those run over the replicas."
    )
