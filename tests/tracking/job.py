"""A training job for tests that need whole processes: job.py STRATEGY LOGGER."""

import sys
from pathlib import Path

import pytorch_lightning as pl

import perfkit
from tests.profiler.support import Straggler, loader, make_trainer


class Endless(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        with Path("trained").open("a") as file:
            file.write(".")


if __name__ == "__main__":
    strategy, kind = sys.argv[1:]
    if kind == "stock":
        logger = pl.loggers.MLFlowLogger("job", tracking_uri="sqlite:///mlruns/mlflow.db")
    else:
        logger = perfkit.mlflow_logger("job")
    if strategy == "endless":
        trainer = make_trainer(perfkit.StepProfiler(1), Endless(), logger=logger, max_epochs=-1)
    else:
        trainer = make_trainer(
            perfkit.StepProfiler(), logger=logger, strategy=strategy, devices=2, log_every_n_steps=1
        )
    trainer.fit(Straggler(), loader(96))
