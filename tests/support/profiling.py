import time
from collections import defaultdict

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from perfkit import StepProfiler

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
PARTS = ("data", "transfer", "forward", "backward", "optimizer", "other")


class MemoryLogger(pl.loggers.Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.points, self.params = defaultdict(list), {}

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.points[key].append((step, value))

    def log_hyperparams(self, params):
        self.params.update(params)

    def steps(self, key):
        return [step for step, _ in self.points[key]]

    def values(self, key):
        return [value for _, value in self.points[key]]


class Regression(pl.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1)
        )

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def loader(samples=40, batch_size=4, **options):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=batch_size, **options)


def make_trainer(*callbacks, logger=None, package=pl, **options):
    options = {"accelerator": "cpu", "max_epochs": 1} | QUIET | options
    return package.Trainer(
        callbacks=list(callbacks), logger=MemoryLogger() if logger is None else logger, **options
    )


def fit(*callbacks, model=None, data=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model or Regression(), loader() if data is None else data)
    return trainer


def same_weights(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    return list(ours) == list(theirs) and all(torch.equal(ours[key], theirs[key]) for key in ours)


class FakeTime:
    """Stands in for the step clock's `time`, so that tests of attribution are exact and take no time."""

    def __init__(self):
        self.now = 100.0

    def perf_counter(self):
        return self.now

    def spend(self, ms):
        self.now += ms / 1000


def profile_of(*callbacks, profiler=None, **options):
    """The trainer, and what StepProfiler found in its fit."""
    profiler = profiler or StepProfiler()
    return fit(profiler, *callbacks, **options), profiler._profile


def topics(profile):
    return {finding.topic: str(finding) for finding in profile.findings}


class Straggler(Regression):
    def training_step(self, batch, batch_idx):
        time.sleep(0.03 * self.global_rank)
        return super().training_step(batch, batch_idx)
