"""Training jobs, for tests that need whole processes."""

import os
import resource
import signal
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl

from perfkit import ActivationCheckpointing, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from tests.support.budgets import Task, rows
from tests.support.budgets import loader as loader_of
from tests.support.profiling import Straggler, fit, loader


class Counts(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        with Path("trained").open("a") as file:
            file.write(".")
        time.sleep(0.02)  # The writer needs a core to start on.


def endless(environment):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "max_epochs": -1}
    fit(StepProfiler(1), Counts(), data=loader(96), logger=mlflow_logger("job"), **options)


def on_two_ranks(stock, strategy):
    uri = f"sqlite:///{os.getcwd()}/mlruns/mlflow.db"  # MLflow keeps a connection for each URI.
    logger = (pl.loggers.MLFlowLogger if stock else mlflow_logger)("job", tracking_uri=uri)
    options = {"strategy": strategy, "devices": 2, "log_every_n_steps": 1}
    fit(StepProfiler(), model=Straggler(), data=loader(96), logger=logger, **options)


def on_a_full_disk(steps):
    """No file can grow until the middle of the fit. It gives the weights, and perfkit's warnings."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    class MakesRoom(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.logger.log_metrics({"batch": 0}, trainer.global_step - 1)
            if trainer.global_step == steps // 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    pl.seed_everything(0, verbose=False)
    callbacks = StepProfiler(), ActivationCheckpointing(0.5), MakesRoom()
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(*callbacks, model=Task(), data=loader_of(rows(steps)), logger=mlflow_logger("full"))
    said = [str(warning.message) for warning in caught if warning.category is PerfkitWarning]
    return trainer.lightning_module.state_dict(), said
