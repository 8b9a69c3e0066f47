"""`placement="auto"`: traces the step, measures the devices, and searches."""

from __future__ import annotations

import gc
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from perfkit.core.devices import CPU
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.errors import BudgetError
from perfkit.formats.device_graph import GB, Device, DeviceGraph
from perfkit.formats.graph import StepGraph
from perfkit.formats.names import lineage
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.run_config import SimulatorOptions
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import update_workspace_share
from perfkit.measure.device_probe import probe_device, probe_devices, room_on
from perfkit.placement.assignment import Assignment, assign
from perfkit.placement.live_placement import LivePlacement, batch_on
from perfkit.placement.planning import fitting
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.search import Search
from perfkit.placement.planning.step_graph import graph_of_step
from perfkit.placement.spread import spread, weight_bytes
from perfkit.recompute.step_tracing import trace_training_step
from perfkit.simulator.schedule import one_job_at_a_time
from perfkit.simulator.simulator import Simulation
from perfkit.trainer.plan_log import Files, log_files
from perfkit.trainer.protocols import memory_policy
from perfkit.trainer.run_log import RunLog

_ROOMY = 0.5  # Weights that take more of a device leave none for their gradients, or for activations.
_WORTH_SPLITTING = 0.9  # The simulator is too rough to leave one device for a smaller gain.


@dataclass(frozen=True)
class SearchResult:
    """The plan that a placement search found, with the trace and the simulation behind it."""

    step: StepGraph
    problem: PlacementProblem
    search: Search
    outcome: Simulation
    plan: PlacementPlan


def first_assignment(model: nn.Module, devices: list[torch.device], for_training: bool) -> Assignment:
    """Returns a placement by weight size, used until the step is traced, or for good outside `fit`."""
    everywhere = {device: room_on(device) for device in devices}
    room = {device: size for device, size in everywhere.items() if device != CPU} or everywhere
    if for_training:
        mapping, fullest = spread(model, room)
        return assign(model, mapping if fullest <= _ROOMY else {}, CPU)
    total = sum(weight_bytes(model).values())
    if CPU in everywhere:
        everywhere[CPU] += total  # They are there already.
    for some in (*({device: size} for device, size in room.items()), room, everywhere):
        mapping, fullest = spread(model, some)
        if fullest <= (1 if some is everywhere else _ROOMY):
            return assign(model, mapping, CPU)
    raise BudgetError(
        f"The weights of {type(model).__name__} take {format_size(total)}, and do not fit in the "
        f"{format_size(sum(everywhere.values()))} of {', '.join(map(str, devices))}. Add devices, or use "
        "lower precision.",
        total,
    )


def search(
    trainer: Any, live: LivePlacement, devices: list[torch.device], batch: Any, batch_idx: int, log: RunLog
) -> PlacementPlan:
    """Traces the step on this batch, finds the best placement, and moves the model there."""
    with live.autocast([*devices, CPU]):
        step = _trace_where_it_fits(trainer, live, batch, batch_idx)
    traced_under = live.assignment
    assert traced_under is not None
    live.move_to_host()
    found = find_placement(trainer, step, traced_under, devices, live.compute_dtype)
    live.place_as_planned(found.plan)
    logging.getLogger("perfkit").info("%s", found.plan)
    log.log_metrics({"placement/predicted_ms": found.outcome.makespan_ms})
    log_files(log, "the placement search", lambda: _search_files(found))
    return found.plan


def _search_files(found: SearchResult) -> Files:
    from perfkit.placement.pictures.search_files import search_files  # matplotlib is slow to import

    yield "plans/graph.json", found.step.model_dump_json()
    yield "plans/devices.json", found.problem.hardware.to_json()
    for path, content in search_files(found.problem, found.search, found.outcome):
        yield f"search/{path}", content


def _trace_where_it_fits(trainer: Any, live: LivePlacement, batch: Any, batch_idx: int) -> StepGraph:
    """Traces the step where the model is, or else on the host."""
    try:
        return trace_training_step(trainer, batch, batch_idx)
    except OOM_TYPES as error:
        if not is_out_of_memory(error) or trainer.strategy.root_device == CPU:
            raise
    gc.collect()  # The failed step's graph holds cycles.
    live.move_to_host()
    return trace_training_step(trainer, batch_on(CPU, batch), batch_idx)


def measured_problem(
    trainer: Any,
    step: StepGraph,
    traced_under: Assignment,
    devices: list[torch.device],
    dtype: torch.dtype,
    held: Mapping[torch.device, int],
) -> PlacementProblem:
    """Measures the devices, and returns the search problem for the traced step on them.

    `held` is the memory that the model already occupies on each device.
    """
    probe = probe_devices(devices, dtype)
    speeds = dict(zip(devices, probe.hardware.devices, strict=True))
    speeds |= {
        device: probe_device(device, dtype)[0] for device in traced_under.devices if device not in speeds
    }

    def timed_on(owner: str) -> Device:
        return speeds[next(traced_under.by_name[at] for at in lineage(owner) if at in traced_under.by_name)]

    max_bytes = policy.limits.max_bytes if (policy := memory_policy(trainer)) else None
    hardware = _with_true_room(probe.hardware, [held.get(device, 0) for device in devices], max_bytes)
    update_share = max(update_workspace_share(trainer.optimizers, device) for device in devices)
    graph = graph_of_step(step, hardware, SimulatorOptions(), timed_on=timed_on, update_share=update_share)
    schedule = None if probe.runs_behind_host else one_job_at_a_time(len(graph.layers))
    return PlacementProblem(graph, hardware, schedule=schedule)


def find_placement(
    trainer: Any, step: StepGraph, traced_under: Assignment, devices: list[torch.device], dtype: torch.dtype
) -> SearchResult:
    """Returns the fastest placement that fits. Move the model to the host first, to free the devices."""
    limits = policy.limits if (policy := memory_policy(trainer)) else None
    weights = sum(weight.nbytes for weight in step.weights)
    problem = measured_problem(trainer, step, traced_under, devices, dtype, {CPU: weights})
    if share := limits and (fitting.least_share(step) if limits.share == 0 else limits.share):
        problem = fitting.under_budget(problem, share)
    search = fitting.quick_search(problem)
    # Without a share, or with max_memory, the callback recomputes whatever each device's memory calls for.
    adapts = limits and not limits.is_fixed and (limits.max_bytes or not share)
    if adapts and fitting.overflow_of(problem, search):
        share = fitting.largest_share_that_fits(problem, fitting.least_share(step))
        problem = fitting.under_budget(problem, share or 1.0)
        search = fitting.quick_search(problem)
    if fitting.overflow_of(problem, search):
        advice = "give the Trainer perfkit.ActivationCheckpointing(budget={:g})"
        raise fitting.shortfall(problem, search, step, advice.format)

    whole = problem.space.trivial()
    alone = problem.evaluate(whole)
    near_best = (alone.overflow_bytes == 0) & (alone.ms * _WORTH_SPLITTING <= search.best.score)
    placement = problem.placement_of(whole[near_best.argmax()] if near_best.any() else search.best.genes)
    outcome = problem.simulate(placement)
    return SearchResult(step, problem, search, outcome, problem.plan_of(placement, outcome))


def _with_true_room(hardware: DeviceGraph, held: list[int], max_bytes: int | None) -> DeviceGraph:
    """Adds what the model already holds to each device's free memory, and caps that at `max_memory`."""
    limit = max_bytes / GB if max_bytes else float("inf")
    devices = [
        device.model_copy(update={"memory": min(limit, device.memory + nbytes / GB)})
        for device, nbytes in zip(hardware.devices, held, strict=True)
    ]
    return hardware.model_copy(update={"devices": devices})
