"""Trains the demo's task on two ranks, from an unbalanced split that the tuner improves."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import pytorch_lightning as pl
import torch
import typer

from perfkit import PipelineStrategy
from perfkit._torch.features import why_too_old
from perfkit.cli.demo_task import EXPERIMENT
from perfkit.cli.demo_task.task import StripeClassifier, striped_images
from perfkit.errors import PerfkitWarning
from perfkit.profiler.step_profiler import StepProfiler
from perfkit.tracking.store import Store
from perfkit.trainer.logger import mlflow_logger
from perfkit.trainer.model_argument import without_lightnings_advice
from perfkit.tuning.placement_tuner import PlacementTuner

RANKS = 2
TRIALS, STEPS_PER_TRIAL = 2, 3
UNBALANCED = ["resnet.stages.3.1"]


class _OnEachRank(pl.Callback):
    """Sets each rank's threads and warnings, and prints the tuner's trials."""

    def __init__(self, tuner: PlacementTuner, threads: int) -> None:
        self._tuner, self._threads, self._shown = tuner, threads, 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        torch.set_num_threads(self._threads)
        self._quiet = without_lightnings_advice()
        self._quiet.__enter__()  # until the rank ends
        warnings.filterwarnings("ignore", ".*counts stages", PerfkitWarning)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        rows = self._tuner.state.rows if self._tuner.state and trainer.is_global_zero else []
        for row in rows[self._shown :]:
            times = f"predicted {row.predicted_ms:4.0f} ms, measured {row.measured_ms:4.0f} ms"
            typer.echo(f"  {row.role:<9} {row.placement:<38} {times}")
        self._shown = len(rows)


def train_in_pipeline(store: Store, name: str, steps: int) -> bool:
    """Trains as a tuned pipeline, and returns whether this torch can.

    Call it before torch has computed anything, because a forked rank would hang on OpenMP's threads.
    """
    if reason := why_too_old("PipelineStrategy"):
        typer.echo(f"{name} is left out: {reason}")
        return False
    typer.echo(f"{name}: {RANKS} ranks on the CPU, from an unbalanced split")
    # Forked ranks need no imports. Lightning's default would run the whole command again for the second.
    may_fork = sys.platform == "linux" and not torch.cuda.device_count()
    threads, tuner = torch.get_num_threads(), PlacementTuner(TRIALS, steps_per_trial=STEPS_PER_TRIAL)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with without_lightnings_advice():
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=RANKS,
            strategy=PipelineStrategy(
                UNBALANCED, microbatches=2, start_method="fork" if may_fork else "spawn"
            ),
            max_epochs=1,
            logger=mlflow_logger(EXPERIMENT, run_name=name, tracking_uri=store.uri),
            callbacks=[_OnEachRank(tuner, max(1, threads // RANKS)), StepProfiler(), tuner],
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(StripeClassifier(), striped_images(steps))
    torch.set_num_threads(threads)
    typer.echo(f"  {tuner.reason}")
    return True
