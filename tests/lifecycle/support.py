"""One small task, trained with every callback and without any."""

import warnings

import pytorch_lightning as pl
import torch

from perfkit import ActivationCheckpointing, PlacementStrategy, PlacementTuner, StepProfiler
from tests.support.budgets import Task, loader, rows
from tests.support.profiling import QUIET, MemoryLogger

STEPS = 8


class WithData(Task):
    def __init__(self, lr: float = 0.01):
        torch.manual_seed(0)
        super().__init__()
        self.lr = lr

    def forward(self, batch):
        return self.model(batch)

    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch)
        self.log("train_loss", loss)
        return loss

    def train_dataloader(self):
        return loader(rows(STEPS, 256))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def plain_trainer(**options):
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "logger": False, **QUIET, **options})


def full_trainer(**options):
    """On one CPU the tuner has nothing to try. tests/simulated_devices/test_lifecycle.py gives it more."""
    warnings.filterwarnings("ignore", "PlacementTuner has nothing to tune")
    callbacks = [StepProfiler(), ActivationCheckpointing(0.6), PlacementTuner()]
    ours = {"callbacks": callbacks, "strategy": PlacementStrategy({"": "cpu"}), "logger": MemoryLogger()}
    return plain_trainer(**ours | options)


def trained(trainer, **options):
    trainer.fit(model := WithData(), **options)
    return model


def assert_they_acted(trainer, batches=STEPS):
    profiler, checkpointing = (
        next(callback for callback in trainer.callbacks if isinstance(callback, kind))
        for kind in (StepProfiler, ActivationCheckpointing)
    )
    assert profiler.summary["summary/batches"] == batches
    assert checkpointing.plan.recompute and checkpointing.plan.share <= 0.6
