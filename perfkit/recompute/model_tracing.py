"""Traces a command's MODEL, by default on the host, so that no accelerator has to hold it."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from typing import Any

import torch

from perfkit.errors import PerfkitError
from perfkit.formats.graph import StepGraph
from perfkit.recompute.step_tracing import trace_training_step
from perfkit.trainer.model_argument import load_model, without_lightnings_advice
from perfkit.trainer.packages import PACKAGES, Callback


class _Traced(Exception):
    """Ends the fit before its first step."""


class _Tracer(Callback):
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        raise _Traced(trace_training_step(trainer, batch, batch_idx))


def trace_model(name: str, batch_size: int | None, accelerator: str = "cpu") -> StepGraph:
    # Whatever the user's code prints must stay out of the command's JSON.
    with contextlib.redirect_stdout(sys.stderr), without_lightnings_advice():
        module, batch = load_model(name, batch_size)
        package = next(p for p in map(import_module, PACKAGES) if isinstance(module, p.LightningModule))
        trainer = package.Trainer(
            accelerator=accelerator,
            devices=1,
            max_epochs=1,
            limit_val_batches=0,
            callbacks=[_Tracer()],
            barebones=True,
        )
        batches: Any = [batch]
        try:
            trainer.fit(
                module.train(),
                torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda same: same),
            )
        except _Traced as traced:
            return traced.args[0]
    raise PerfkitError(f"MODEL {name!r} ran no training step. Return a batch that is not None.")
