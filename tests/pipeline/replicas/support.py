"""Runs one job as DDP on 2 ranks, and as pipelines on 2 and on 4."""

import os
from dataclasses import dataclass

import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader

import perfkit
from tests.pipeline.support import Launch, Result, fit, make

CUT = ["blocks.1"]
two, four = Launch(2), Launch(4)


@dataclass
class Run:
    result: Result
    plan: object
    metrics: dict
    notes: dict


class Last(Callback):
    def on_train_end(self, trainer, model):
        self.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}


def pipeline(replicas, split=CUT, **arguments):
    return perfkit.PipelineStrategy(split, replicas=replicas, timeout=30, **arguments)


def ddp():
    return DDPStrategy(find_unused_parameters=True)


def run(kind, strategy, callbacks=(), loaders=None, **options):
    model, loader = make(kind)
    validation = DataLoader(loader.dataset[:10], 3) if "validation_step" in dir_of(kind) else None
    if loaders is not None:
        loader, validation = loaders(loader.dataset)
    last = Last()
    result = fit(model, loader, strategy, [last, *callbacks], validation=validation, **options)
    notes = {name: getattr(model, name, None) for name in ("trained", "validated")}
    return Run(result, getattr(strategy, "plan", None), last.metrics, notes)


def dir_of(kind):
    return {name for base in kind.__mro__ if base.__module__.startswith("tests.") for name in vars(base)}


def rank():
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
