"""Measures what each module call and each rank costs, for the search among splits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from perfkit.core.trees import tensors_in
from perfkit.distributed.skeleton import Spec, fresh_copy
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import free_bytes, static_memory, update_workspace_share, usable_bytes
from perfkit.measure.links import probe_link
from perfkit.measure.timing import time_calls
from perfkit.microbatch.slicing import Microbatch
from perfkit.pipeline.inspection import StepStructure, dry_run, step_on
from perfkit.pipeline.planning.call_sequence import CallSequence, ModuleCall
from perfkit.pipeline.planning.costs import PipelineCosts, RankResources
from perfkit.pipeline.probe import Probe
from perfkit.pipeline.runtime.stage import Stages
from perfkit.pipeline.shared_model import SharedModel
from perfkit.recompute.tracer import trace_step
from perfkit.trainer.protocols import MemoryLimits

_TIMED_RUNS = 3

_ALIKE = 1.3  # Ranks whose speeds differ by less are taken to differ by noise.

_SAMPLE_BYTES = 4 * MIB


def measure_costs(
    shared: SharedModel,
    structure: StepStructure,
    schedule: Stages,
    piece: Microbatch,
    rest: tuple[Any, ...],
    limits: MemoryLimits | None,
) -> PipelineCosts:
    """Collective. `limits` are those of the trainer's memory policy."""
    calls, model = structure.calls, shared.view()
    runs = []
    for _ in range(_TIMED_RUNS):
        with dry_run(shared):
            probe = Probe(model, shared.weights, timed=True)
            probe.run(step_on(shared, piece.batch, rest))
        times = {position.call: (position.forward_ms, position.backward_ms) for position in probe.positions}
        runs.append([times.get(position.call, (0.0, 0.0)) for position in calls.positions])
    own = _evened_out(np.min(runs, axis=0).T, calls.positions)
    gathered = np.array(shared.group.all_gather_object(own))
    totals = gathered.sum(axis=(1, 2))
    alike = (totals < _ALIKE * np.median(totals)) & (totals * _ALIKE > np.median(totals))
    if alike.any():
        gathered[alike] = gathered[alike].mean(axis=0)
    share = None if limits is None else 1.0 if limits.share is None else limits.share
    if share is not None:
        _find_drops(shared, calls, piece, rest)
    resources = _rank_resources(shared, limits.max_bytes if limits else None)
    return PipelineCosts(
        calls, gathered.transpose(1, 0, 2), schedule.orders(), resources, share, 2 * structure.glue_ms
    )


def _evened_out(times: np.ndarray, positions: list[ModuleCall]) -> np.ndarray:
    """Reduces timing noise: identical blocks get their median time, unless one takes at least twice that."""
    groups = defaultdict(list)
    for at, position in enumerate(positions):
        groups[position.likeness, position.saved_bytes].append(at)
    for members in groups.values():
        usual = np.median(times[:, members], axis=1, keepdims=True)
        times[:, members] = np.where(times[:, members] < 2 * usual, usual, times[:, members])
    return times


def _find_drops(shared: SharedModel, calls: CallSequence, piece: Microbatch, rest: tuple[Any, ...]) -> None:
    """Traces one of each kind of unit, for what recomputing each of its saved values frees and costs."""
    known: dict[object, list[tuple[int, float]]] = {}

    def trace(position: ModuleCall, unit: nn.Module, args: Any, kwargs: Any) -> None:
        if position.likeness in known:
            return
        inputs = fresh_copy((args, kwargs))

        def forward() -> torch.Tensor:
            outputs = [
                tensor.sum() for tensor in tensors_in(unit(*inputs[0], **inputs[1])) if tensor.requires_grad
            ]
            return sum(outputs, torch.zeros((), requires_grad=True))

        graph = trace_step(unit, forward, inputs)
        saved = (
            graph.values[at] for at in {moment.subject for moment in graph.moments if moment.event == "save"}
        )
        known[position.likeness] = [
            (value.nbytes - value.replay.residue_bytes, value.replay.ms + value.replay.prepare_ms)
            for value in saved
            if value.replay and value.nbytes > value.replay.residue_bytes
        ]

    with dry_run(shared):
        probe = Probe(shared.view(), shared.weights)
        probe.before_unit = trace
        probe.run(step_on(shared, piece.batch, rest))
    known = shared.group.broadcast(known, 0)
    for position in calls.positions:
        position.drops = known.get(position.likeness, [])


def _rank_resources(shared: SharedModel, max_bytes: int | None) -> RankResources:

    group, trainer = shared.group, shared.trainer
    device = str(group.device) if group.device.type == "cuda" else "cpu"
    static = static_memory(shared.module, trainer.optimizers, has_buckets=False)
    capacity = static.present[device] + usable_bytes(device, free_bytes(device, trainer.num_devices))
    sample = torch.ones(_SAMPLE_BYTES // 4, dtype=torch.float32, device=group.device)

    def least_ms(action: Callable[[], object]) -> float:
        return min(time_calls(action, [group.device]).ms for _ in range(_TIMED_RUNS))

    def send_ms(nbytes: int) -> float:
        tensor = sample[: nbytes // 4]

        def there_and_back() -> None:
            for source in (0, group.size - 1):
                group.share(tensor if source == group.rank else None, Spec.of(tensor), source)

        return max(group.all_gather_object(least_ms(there_and_back) / 2))

    link = probe_link(send_ms, _SAMPLE_BYTES)
    link = link._replace(latency_ms=2 * link.latency_ms)  # A stage sends a note before its tensors.
    workspace = update_workspace_share(trainer.optimizers, group.device)
    pass_ms = least_ms(lambda: sample + sample) / _SAMPLE_BYTES
    rows = group.all_gather_object((int(max_bytes or capacity), static.state_share, workspace, pass_ms))
    capacities, shares, workspaces, passes = zip(*rows, strict=True)
    # An optimizer passes over the weights once, and about three times more for each tensor of state.
    updates = [ms * (1 + 3 * max(shares)) for ms in passes]
    copies = 1 + (trainer.accumulate_grad_batches > 1)
    return RankResources(list(capacities), updates, link.as_channel(), max(shares), max(workspaces), copies)
