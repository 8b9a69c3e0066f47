"""Finds the compiler budget under which a compiled model meets the user's, on dry runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from perfkit._torch.autograd import wrap_backward
from perfkit._torch.compiler import forget_compiled_code, memory_budget
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.core.rng import RandomState
from perfkit.errors import PerfkitError
from perfkit.measure.cold_steps import cudnn_searches
from perfkit.memory.budget import AIM
from perfkit.memory.controller import Controller
from perfkit.patches import Patches
from perfkit.recompute import compiler_budget
from perfkit.recompute.planning.planner import Planner
from perfkit.trainer.dry_run import DryRun

_MOST_COMPILES = 5


def fit_compiled_code(controller: Controller, dry_run: DryRun) -> None:
    """Sets the controller's compiler budget, unless the eager part of the step can make the room."""
    budget = memory_budget()
    if cudnn_searches(controller.context.model):
        _trace(controller, dry_run)
    planner, users_draws = _trace(controller, dry_run)
    if planner is not None:
        controller.cache.traces.plain_bytes = planner.plain.activation_bytes
    for compiles_left in reversed(range(_MOST_COMPILES)):
        shortfall = dry_run.max_over_ranks(2.0 if planner is None else _shortfall(controller, planner))
        if (
            not dry_run.max_over_ranks(float(planner is None or _needs_a_plan(controller, planner)))
            and planner
        ):
            shortfall = dry_run.max_over_ranks(_measured_shortfall(controller, dry_run, planner))
        if (shortfall <= 1 and not controller.budget.least) or budget <= compiler_budget.LEAST:
            return
        # The peak falls more slowly than the budget, so each step goes a little further.
        budget = 0.0 if controller.budget.least or not compiles_left else budget / shortfall**1.5 - 0.05
        controller.replanner.compiler_budget = budget = max(round(budget, 2), compiler_budget.LEAST)
        forget_compiled_code()
        dry_run.forget_results()
        planner, draws = _trace(controller, dry_run)
        if draws and not users_draws:
            raise PerfkitError(
                f"At activation_memory_budget={budget:g}, the compiled code draws random numbers again in "
                "backward, which would spoil the gradients. Leave the layers with dropout uncompiled, or "
                "raise the budget."
            )


def _needs_a_plan(controller: Controller, planner: Planner) -> bool:
    return planner.excess(planner.plain, controller.limits_for(planner)) > 0


def _measured_shortfall(controller: Controller, dry_run: DryRun, planner: Planner) -> float:
    """Returns the measured peak over the limit, since compiled code can hold what autograd let go."""
    meter = controller.meter()
    allocations = dry_run.run(lambda: controller.step(meter=meter)).allocations
    peaks = allocations.reading().activation_bytes if allocations else {}
    limits = zip(planner.graph.devices, controller.limits_for(planner), strict=True)
    return max(peaks.get(device, 0) / max(limit, 1) for device, limit in limits)


def _shortfall(controller: Controller, planner: Planner) -> float:
    """Returns how many times the limit the smallest plan still needs."""
    limits = controller.limits_for(planner)
    if not _needs_a_plan(controller, planner):
        return 1.0
    peaks = planner.device_peaks(planner.least).values()
    return max(peak / max(limit * AIM, 1) for peak, limit in zip(peaks, limits, strict=True))


def _trace(controller: Controller, dry_run: DryRun) -> tuple[Planner | None, bool]:
    """Returns the step's planner, or None after an OOM, and whether backward drew random numbers."""
    devices = {torch.device("cpu"), *(p.device for p in controller.context.model.parameters())}
    draws: list[bool] = []

    def watched(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = [RandomState(None, device) for device in devices]
        result = backward(*args, **kwargs)
        draws.extend(not torch.equal(state.state, state.get()) for state in before)
        return result

    patches = Patches()
    wrap_backward(patches, watched)
    try:
        step = dry_run.run(lambda: controller.traced_step(dry_run.batch))
    except OOM_TYPES as error:
        if not is_out_of_memory(error):
            raise
        return None, False
    finally:
        patches.undo()
    return controller.planner_for(controller.trace_of(step)), any(draws)
