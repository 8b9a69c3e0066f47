"""`placement="auto"`: traces the step, measures the devices, and searches."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from perfkit.errors import BudgetError
from perfkit.formats.device_graph import GB, Device, DeviceGraph
from perfkit.formats.graph import StepGraph
from perfkit.formats.names import lineage
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.run_config import SimulatorOptions
from perfkit.formats.sizes import format_size
from perfkit.measure.device_probe import probe_device, room_on, survey_devices
from perfkit.planning.placement import fitting
from perfkit.planning.placement.problem import Problem
from perfkit.planning.placement.schedule import one_job_at_a_time
from perfkit.planning.placement.search import Search
from perfkit.planning.placement.simulator import Outcome
from perfkit.planning.placement.step_graph import graph_of_step
from perfkit.runtime.placement.assignment import Assignment, assign
from perfkit.runtime.placement.devices import CPU
from perfkit.runtime.placement.spread import spread, weight_bytes
from perfkit.training.callbacks.activation_checkpointing import ActivationCheckpointing
from perfkit.training.checkpointing.budget import Budget
from perfkit.training.checkpointing.verification import is_out_of_memory
from perfkit.training.strategies.step_tracing import trace_training_step

_ROOMY = 0.5  # Weights that take more of a device leave none for their gradients, or for activations.
_WORTH_SPLITTING = 0.9  # The simulator is too rough to leave one device for a smaller gain.


@dataclass(frozen=True)
class Found:
    step: StepGraph
    problem: Problem
    search: Search
    outcome: Outcome
    plan: PlacementPlan


def first_assignment(model: nn.Module, devices: list[torch.device], for_training: bool) -> Assignment:
    """Where the model waits for its trace, or where it stays if there is no training step to trace."""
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


def trace_where_it_fits(
    trainer: Any, batch: Any, batch_idx: int, move_to_host: Callable[[], Any]
) -> StepGraph:
    """Where the model is, else on the host. `move_to_host` moves it, and returns the batch there."""
    try:
        return trace_training_step(trainer, batch, batch_idx)
    except RuntimeError as error:
        if not is_out_of_memory(error) or trainer.strategy.root_device == CPU:
            raise
    gc.collect()  # The failed step's graph holds cycles.
    return trace_training_step(trainer, move_to_host(), batch_idx)


def measured_problem(
    trainer: Any,
    step: StepGraph,
    traced_under: Assignment,
    devices: list[torch.device],
    dtype: torch.dtype,
    held: Mapping[torch.device, int],
) -> Problem:
    """The traced step on the devices as they are now. `held` is what the model already takes of each."""
    survey = survey_devices(devices, dtype)
    speeds = dict(zip(devices, survey.hardware.devices, strict=True))
    speeds |= {
        device: probe_device(device, dtype)[0] for device in traced_under.devices if device not in speeds
    }

    def timed_on(owner: str) -> Device:
        return speeds[next(traced_under.by_name[at] for at in lineage(owner) if at in traced_under.by_name)]

    budget, _ = _checkpointing(trainer)
    hardware = _with_true_room(survey.hardware, [held.get(device, 0) for device in devices], budget)
    update_share = float(step.optimizer_state_share > 1.5 and _steps_all_weights_at_once(trainer, devices))
    graph = graph_of_step(step, hardware, SimulatorOptions(), timed_on=timed_on, update_share=update_share)
    schedule = None if survey.runs_behind_host else one_job_at_a_time(len(graph.layers))
    return Problem(graph, hardware, schedule=schedule)


def find_placement(
    trainer: Any, step: StepGraph, traced_under: Assignment, devices: list[torch.device], dtype: torch.dtype
) -> Found:
    """Call it with the model on the host, so that the devices show all their room."""
    budget, given_share = _checkpointing(trainer)
    weights = sum(weight.nbytes for weight in step.weights)
    problem = measured_problem(trainer, step, traced_under, devices, dtype, {CPU: weights})
    if share := given_share or (budget and (fitting.least_share(step) if budget.least else budget.share)):
        problem = fitting.under_budget(problem, share)
    search = fitting.quick_search(problem)
    # Without a share, or with max_memory, the callback recomputes whatever each device's memory calls for.
    adapts = budget and not given_share and (budget.max_bytes or not share)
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
    return Found(step, problem, search, outcome, problem.plan_of(placement, outcome))


def _checkpointing(trainer: Any) -> tuple[Budget | None, float | None]:
    """The budget of the trainer's ActivationCheckpointing, and the share that its given plan reaches."""
    for callback in trainer.callbacks:
        if isinstance(callback, ActivationCheckpointing):
            return callback._budget, min(1.0, max(callback._given.share, 0.01)) if callback._given else None
    return None, None


def _with_true_room(hardware: DeviceGraph, held: list[int], budget: Budget | None) -> DeviceGraph:
    """What the model holds is room too, and `max_memory` caps every device."""
    limit = budget.max_bytes / GB if budget and budget.max_bytes else float("inf")
    devices = [
        device.model_copy(update={"memory": min(limit, device.memory + nbytes / GB)})
        for device, nbytes in zip(hardware.devices, held, strict=True)
    ]
    return hardware.model_copy(update={"devices": devices})


def _steps_all_weights_at_once(trainer: Any, devices: list[torch.device]) -> bool:
    """Adam's `foreach` step, the default on CUDA, borrows a copy of every weight."""
    by_default = any(device.type == "cuda" for device in devices)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return any(
        not group.get("fused") and (by_default if group.get("foreach") is None else group["foreach"])
        for group in groups
    )
