"""Trains the demo's task once, showing progress."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from perfkit.cli.demo_task import EXPERIMENT
from perfkit.cli.demo_task.task import StripeClassifier, striped_images
from perfkit.memory.memory_budget import MemoryBudget
from perfkit.profiler.step_profiler import StepProfiler
from perfkit.tracking.store import Store
from perfkit.trainer.logger import mlflow_logger
from perfkit.trainer.model_argument import without_lightnings_advice


class _ShowProgress(pl.Callback):
    """Moves a progress bar, and shows the first and the latest loss beside it."""

    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        self._progress = progress
        self._task = progress.add_task(name, total=steps, note="")
        self._first_loss: float | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        plans = any(isinstance(callback, MemoryBudget) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        self._progress.update(self._task, note="planning" if plans else "")

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = float(outputs["loss"])
        self._first_loss = loss if self._first_loss is None else self._first_loss
        self._progress.update(self._task, advance=1, note=f"loss {self._first_loss:.3f} to {loss:.3f}")


def train(
    store: Store, name: str, limit_bytes: int | None, steps: int, run_id: str | None = None
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """Trains under a limit, or plainly if it is None. Returns the weights and the profiler's summary."""
    profiler = StepProfiler()
    columns = [TextColumn("{task.description:<14}"), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()]
    progress = Progress(*columns, TextColumn("{task.fields[note]}"), refresh_per_second=2)
    with progress, without_lightnings_advice():
        callbacks: list[pl.Callback] = [profiler, _ShowProgress(progress, name, steps)]
        if limit_bytes is not None:
            callbacks.append(MemoryBudget(limit_bytes, exact=True))
        logger = mlflow_logger(EXPERIMENT, run_name=name, tracking_uri=store.uri, run_id=run_id)
        torch.manual_seed(0)
        model = StripeClassifier()
        trainer = pl.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            max_epochs=1,
            logger=logger,
            callbacks=callbacks,
            log_every_n_steps=1,
            deterministic=torch.cuda.is_available() or None,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, striped_images(steps))
    return model.state_dict(), profiler.summary
