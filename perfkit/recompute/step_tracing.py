"""Traces the user's `training_step` for a search, and leaves no sign of having run it."""

from __future__ import annotations

import math
from typing import Any

from perfkit.errors import PerfkitError
from perfkit.formats.graph import StepGraph
from perfkit.measure.capacity import free_bytes, static_memory, usable_bytes
from perfkit.measure.memory import MemoryMeter
from perfkit.recompute.checked import ReplayChecks
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.trace_to_graph import build_graph
from perfkit.recompute.tracer import TracingTape
from perfkit.trainer.batches import step_arguments, takes_iterator
from perfkit.trainer.dry_run import DryRun


def trace_training_step(trainer: Any, batch: Any, batch_idx: int) -> StepGraph:
    """Returns the step's graph. It recomputes all it can, so a step that only fits that way can be traced.

    It makes two dry runs, since the first loads kernels, and since two that differ show hidden state.
    """
    model = trainer.lightning_module
    if takes_iterator(model):
        raise PerfkitError(
            'placement="auto" cannot trace a training_step that takes dataloader_iter without using up its '
            "batches. Give a mapping from module name to device."
        )
    static = static_memory(model, trainer.optimizers, has_buckets=False)
    to_come = static.total() - static.present
    rooms = (usable_bytes(device, free_bytes(device)) - to_come[device] for device in static.weights)
    room = min(rooms, default=math.inf)

    def traced() -> RecordedStep:
        meter = MemoryMeter(model, trainer.optimizers, batch)
        return RecordedStep(TracingTape(model, batch, meter, ReplayChecks(), FirstStepPolicy(room, 0)), meter)

    dry_run = DryRun(trainer, batch, (batch, *step_arguments(model, batch_idx)))
    dry_run.run(traced)
    step = dry_run.run(traced)
    assert isinstance(step.tape, TracingTape)
    graph = build_graph(step.tape.log, step.allocations, step.tape.checks, {})
    return graph.model_copy(update={"optimizer_state_share": static.state_share})
