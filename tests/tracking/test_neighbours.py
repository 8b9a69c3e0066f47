"""The logger and StepProfiler beside other tools, and the writer beside training."""

import contextlib
import os
import sqlite3
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI

from perfkit import StepProfiler, mlflow_logger
from perfkit.tracking.spool import ROOT_NAME
from perfkit.tracking.store import Store
from perfkit.trainer.run_resuming import CHECKPOINT_KEY
from tests.support.profiling import Regression, fit, loader, make_trainer, same_weights
from tests.support.ranks import forking_server
from tests.support.tracking import only_run, steps_of

mlflow = pytest.importorskip("mlflow")
CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  logger:
    class_path: perfkit.mlflow_logger
    init_args: {experiment: yaml, run_name: first}
  callbacks:
    - class_path: perfkit.StepProfiler
      init_args: {log_every: 5, peak_tflops: 2, batch_size_fn: tests.tracking.test_neighbours.seven}
"""


def seven(batch):
    return 7


class WithData(Regression):
    def train_dataloader(self):
        return loader()


@pytest.mark.slow
def test_built_from_lightning_clis_yaml_and_beside_autolog(client, monkeypatch):
    plain = fit().lightning_module
    monkeypatch.setattr("sys.argv", ["train"])
    Path("config.yaml").write_text(CONFIG)
    mlflow.set_tracking_uri(client.tracking_uri)
    mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    try:
        cli = LightningCLI(WithData, args=["fit", "--config", "config.yaml"], seed_everything_default=False)
    finally:
        mlflow.pytorch.autolog(disable=True)
        mlflow.set_tracking_uri(None)
    assert same_weights(cli.model, plain)
    run = only_run(client, "yaml")
    assert run.info.run_name == "first" and steps_of(client, run, "time/step_ms") == [4, 9]
    assert run.data.metrics["summary/samples"] == 70 and run.data.metrics["summary/mfu"] > 0
    assert "train_loss" in run.data.metrics  # Only autologging logs it in so short a fit.


@pytest.mark.slow
def test_the_parent_of_spawned_ranks_learns_which_run_they_resumed(client):
    fit(max_steps=3).save_checkpoint("three.ckpt")
    earlier = client.create_run(client.create_experiment("spawn")).info.run_id
    runs = [{"experiment": "spawn", "run_name": None, "run_key": earlier}]
    state = {CHECKPOINT_KEY: {"format": "perfkit.run", "version": 1, "runs": runs}}
    torch.save(torch.load("three.ckpt") | state, "three.ckpt")
    logger = mlflow_logger("spawn")
    logger.log_hyperparams({"before": "fit"})
    forking_server()
    strategy = pl.strategies.DDPStrategy(start_method="forkserver")
    second = make_trainer(logger=logger, max_steps=5, max_epochs=None, strategy=strategy, log_every_n_steps=1)
    second.fit(Regression(), loader(), ckpt_path="three.ckpt")
    assert logger.version == earlier
    logger.log_metrics({"after": 1})
    logger.finalize("success")
    run = only_run(client, "spawn")
    assert steps_of(client, run, "train_loss") == [3, 4]
    assert (run.data.params["before"], run.data.metrics["after"]) == ("fit", 1)
    assert not os.listdir(Path("mlruns", ROOT_NAME))


@pytest.mark.slow
def test_points_show_while_training_has_every_core():
    """benchmarks/mlflow_delay.py times it."""
    store = Store.chosen()  # The writer has yet to create it.

    def stored_steps():
        if store.is_missing:
            return []
        with contextlib.closing(sqlite3.connect(store.database)) as database:
            return [
                step for (step,) in database.execute("SELECT step FROM metrics WHERE key = 'time/step_ms'")
            ]

    class Watcher(pl.Callback):
        """Trains until the first batch has shown, and then one that came after that."""

        def on_train_start(self, trainer, module):
            self.batch, self.shown = 0, []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            busy_until = time.monotonic() + 0.1
            while time.monotonic() < busy_until:
                torch.ones(512, 512) @ torch.ones(512, 512)
            if self.batch in stored_steps():
                self.shown.append(self.batch)
                self.batch, trainer.should_stop = batch_idx, len(self.shown) == 2

    threads = torch.get_num_threads()
    torch.set_num_threads(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    try:
        fit(StepProfiler(), watcher := Watcher(), data=loader(2000), logger=mlflow_logger("watched"))
    finally:
        torch.set_num_threads(threads)
    assert len(watcher.shown) == 2
