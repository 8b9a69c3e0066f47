"""Drives torch.compile's own `activation_memory_budget`, because perfkit cannot see inside compiled code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from perfkit._torch.compiler import partitioning

LEAST = 0.01  # At 0 the partitioner saves inputs alone, and draws random numbers again in backward.


def compiler_budget(budget: float) -> AbstractContextManager[None]:
    return partitioning(budget, _saving_random_draws)


def _saving_random_draws(choose: Callable[..., Any], graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
    """Makes the partitioner save random draws. Below a budget of 1 it may redraw a dropout mask."""
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return choose(graph, *args, **kwargs)
