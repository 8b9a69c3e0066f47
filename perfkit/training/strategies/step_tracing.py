"""Traces the user's `training_step` for a placement search, and leaves no sign of having run it."""

from __future__ import annotations

import inspect
import warnings
from functools import partial
from typing import Any

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.graph import StepGraph
from perfkit.training.checkpointing.budget import Budget
from perfkit.training.checkpointing.controller import Controller, Setting
from perfkit.training.checkpointing.rehearsal import Rehearsal


def trace_training_step(trainer: Any, batch: Any, batch_idx: int) -> StepGraph:
    """It recomputes all it can meanwhile, so a step that only fits with checkpointing can be traced.

    It runs twice, since a first run loads kernels, and since two runs that differ show unseen state.
    """
    model = trainer.lightning_module
    parameters = inspect.signature(model.training_step).parameters
    if "dataloader_iter" in parameters:
        raise PerfkitError(
            'placement="auto" cannot trace a training_step that takes dataloader_iter without using up its '
            "batches. Give a mapping from module name to device."
        )
    takes_index = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    rehearsal = Rehearsal(trainer, (batch, batch_idx) if takes_index else (batch,), {}, batch)
    for _ in range(2):
        controller = Controller(Budget(least=True), Setting(model, lambda: trainer.optimizers))
        step = rehearsal.run(partial(controller.traced_step, batch))
    with warnings.catch_warnings():  # Beside a profiler, memory is estimated, which is enough here.
        warnings.simplefilter("ignore", PerfkitWarning)
        return controller.planner_for(step).graph
