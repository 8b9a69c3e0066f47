"""Finds the compiler budget under which a compiled model meets the user's, on rehearsals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from perfkit._torch.autograd import wrap_backward
from perfkit._torch.compiler import forget_compiled_code, memory_budget
from perfkit.errors import PerfkitError
from perfkit.measure.cold_steps import cudnn_searches
from perfkit.measure.memory import MemoryMeter
from perfkit.patches import Patches
from perfkit.planning.checkpoint.planner import Planner
from perfkit.runtime import compiler_budget
from perfkit.runtime.random_state import RandomState
from perfkit.training.checkpointing.budget import AIM
from perfkit.training.checkpointing.controller import Controller
from perfkit.training.checkpointing.rehearsal import Rehearsal
from perfkit.training.checkpointing.step import Step
from perfkit.training.checkpointing.verification import is_out_of_memory

_MOST_COMPILES = 5


def fit_compiled_code(controller: Controller, rehearsal: Rehearsal) -> None:
    """Leaves `controller.compiler` at None where the eager part of the step can make the room."""
    budget = memory_budget()
    if cudnn_searches(controller.setting.model):
        _trace(controller, rehearsal)
    planner, users_draws = _trace(controller, rehearsal)
    if planner is not None:
        controller.known.plain_bytes = planner.plain.activation_bytes
    for compiles_left in reversed(range(_MOST_COMPILES)):
        shortfall = rehearsal.highest(2.0 if planner is None else _shortfall(controller, planner))
        if not rehearsal.highest(float(planner is None or _needs_a_plan(controller, planner))) and planner:
            shortfall = rehearsal.highest(_measured_shortfall(controller, rehearsal, planner))
        if (shortfall <= 1 and not controller.budget.least) or budget <= compiler_budget.LEAST:
            return
        # The peak falls more slowly than the budget, so each step goes a little further.
        budget = 0.0 if controller.budget.least or not compiles_left else budget / shortfall**1.5 - 0.05
        controller.compiler = budget = max(round(budget, 2), compiler_budget.LEAST)
        forget_compiled_code()
        rehearsal.forget_results()
        planner, draws = _trace(controller, rehearsal)
        if draws and not users_draws:
            raise PerfkitError(
                f"At activation_memory_budget={budget:g}, the compiled code draws random numbers again in "
                "backward, which would spoil the gradients. Leave the layers with dropout uncompiled, or "
                "raise the budget."
            )


def _needs_a_plan(controller: Controller, planner: Planner) -> bool:
    return planner.excess(planner.plain, controller.limits_for(planner)) > 0


def _measured_shortfall(controller: Controller, rehearsal: Rehearsal, planner: Planner) -> float:
    """No checked step follows where nothing is dropped, and compiled code can hold what autograd let go."""
    meter = MemoryMeter(controller.setting.model) if controller.setting.can_measure else None
    ledger = rehearsal.run(lambda: Step(meter=meter, compiler=controller.compiler)).ledger
    peaks = ledger.reading().activation_bytes if ledger else {}
    limits = zip(planner.graph.devices, controller.limits_for(planner), strict=True)
    return max(peaks.get(device, 0) / max(limit, 1) for device, limit in limits)


def _shortfall(controller: Controller, planner: Planner) -> float:
    """How many times the limit the least plan still needs."""
    limits = controller.limits_for(planner)
    if not _needs_a_plan(controller, planner):
        return 1.0
    peaks = planner.device_peaks(planner.least).values()
    return max(peak / max(limit * AIM, 1) for peak, limit in zip(peaks, limits, strict=True))


def _trace(controller: Controller, rehearsal: Rehearsal) -> tuple[Planner | None, bool]:
    """The step's planner, or None if it ran out of memory, and whether backward drew random numbers."""
    devices = {torch.device("cpu"), *(p.device for p in controller.setting.model.parameters())}
    draws: list[bool] = []

    def watched(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = [RandomState(None, device) for device in devices]
        result = backward(*args, **kwargs)
        draws.extend(not torch.equal(state.state, state.get()) for state in before)
        return result

    patches = Patches()
    wrap_backward(patches, watched)
    try:
        step = rehearsal.run(lambda: controller.traced_step(rehearsal.batch))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None, False
    finally:
        patches.undo()
    return controller.planner_for(step), any(draws)
