"""Estimates the least checkpointing budget that a step allows, without tracing it.

The planner's exact figure needs a dispatch mode on a step, which the profiler may not install. So this errs
on the high side, for a budget that is refused is worse than one that saves less.
"""

from __future__ import annotations

import functools
import re

import numpy as np
import torch
from torch import nn

from perfkit.measure.memory import AllocationTrace
from perfkit.profiler.advice.facts import StepOutline
from perfkit.recompute.ops import describe

_NEARBY = 6  # A tensor is in use for this many allocations and releases after it is made and before it goes.
_NEGLIGIBLE = 1000  # times smaller than the activation peak
_CUTS = 0.1  # of the activation peak, kept for the replays to start from


def safe_share(model: nn.Module, outline: StepOutline, trace: AllocationTrace, device: str) -> float:
    """Returns a share of the activation peak that recompute can be trusted to meet."""
    peak = int(trace.activation_levels(device, trace.activations).max(initial=0))
    if not peak or not outline.nodes:
        return 1.0
    droppable = _droppable_bytes(model, outline)
    fixed = sum(node.kept_bytes for node in outline.nodes) - droppable
    return max((fixed + _bytes_in_use(trace, device, peak)) / peak, 1 - droppable / peak) + _CUTS


def _droppable_bytes(model: nn.Module, outline: StepOutline) -> int:
    """Returns what replayable ops keep of their own results, and of other replayable ops'."""
    # Where they are not one kernel, torch's recurrent layers write their gates in place, slice by slice.
    recurrent = {path for path, it in model.named_modules() if isinstance(it, nn.RNNBase | nn.RNNCellBase)}
    is_replayable: list[bool] = []  # by node, for its op's result
    total = 0
    for node in outline.nodes:
        inputs_are = all(is_replayable[source] for source in node.sources)
        kind = "other" if node.module in recurrent else _kind_of(node.name)
        is_replayable.append(inputs_are if kind == "view" else kind == "replayable")
        total += node.kept_bytes if inputs_are and is_replayable[-1] else 0
    return total


@functools.cache
def _kind_of(node_name: str) -> str:
    """Returns "view", "replayable" or "other", for the op whose backward has that name."""
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", re.sub(r"Backward\d+$", "", node_name)).lower()
    packets = filter(None, (getattr(torch.ops.aten, each, None) for each in (name, f"_{name}")))
    ops = [describe(getattr(packet, overload)) for packet in packets for overload in packet.overloads()]
    if any(op.is_view for op in ops):
        return "view"
    return "replayable" if any(op.replayable for op in ops) else "other"


def _bytes_in_use(trace: AllocationTrace, device: str, peak: int) -> int:
    """Returns the most that ops read and write at about one time, which no plan can drop."""
    blocks = [
        (block.born, trace.timeline.length if end is None else end, block.nbytes)
        for block, end in trace.activations.items()
        if block.device == device
        and block.nbytes * _NEGLIGIBLE >= peak
        and not any(
            start <= block.born < (stop or trace.timeline.length) for start, stop in trace.optimizer_spans
        )
    ]
    events = np.unique([position for block in blocks for position in block[:2]])
    changes = np.zeros(len(events) + 1, dtype=np.int64)
    for born, freed, nbytes in blocks:
        first, last = np.searchsorted(events, (born, freed))
        changes[[first, last]] += nbytes, -nbytes
        if last - first > 2 * _NEARBY:
            changes[[first + _NEARBY, last - _NEARBY]] += -nbytes, nbytes
    return int(np.cumsum(changes).max())
