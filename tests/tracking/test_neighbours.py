"""The logger and StepProfiler beside other tools, and the writer beside training."""

import os
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI

from perfkit import mlflow_logger
from perfkit.tracking import spare_core
from perfkit.tracking.spool import ROOT_NAME
from perfkit.trainer.run_keeper import CHECKPOINT_KEY
from tests.support.profiling import Regression, fit, loader, make_trainer, same_weights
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
    assert "train_loss" in only_run(client, "Default").data.metrics


@pytest.mark.slow
def test_the_parent_of_spawned_ranks_learns_which_run_they_resumed(client):
    fit(max_steps=3).save_checkpoint("three.ckpt")
    earlier = client.create_run(client.create_experiment("spawn")).info.run_id
    runs = [{"experiment": "spawn", "run_name": None, "run_key": earlier}]
    state = {CHECKPOINT_KEY: {"format": "perfkit.run", "version": 1, "runs": runs}}
    torch.save(torch.load("three.ckpt") | state, "three.ckpt")
    logger = mlflow_logger("spawn")
    logger.log_hyperparams({"before": "fit"})
    strategy = pl.strategies.DDPStrategy(start_method="forkserver")
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "pytorch_lightning"])
    second = make_trainer(logger=logger, max_steps=5, max_epochs=None, strategy=strategy, log_every_n_steps=1)
    second.fit(Regression(), loader(), ckpt_path="three.ckpt")
    assert logger.version == earlier
    logger.log_metrics({"after": 1})
    logger.finalize("success")
    run = only_run(client, "spawn")
    assert steps_of(client, run, "train_loss") == [3, 4]
    assert (run.data.params["before"], run.data.metrics["after"]) == ("fit", 1)
    assert not os.listdir(Path("mlruns", ROOT_NAME))


@pytest.mark.parametrize(
    ("idle_cores", "training_cores", "waits"),
    [(1, 1, [0.5, 0.5]), (0, 1, [30, 30]), (0, 2, [300, 100])],
    ids=["a core is idle", "others have the cores", "training has them"],
)
def test_the_writer_waits_for_a_spare_core(monkeypatch, idle_cores, training_cores, waits):
    class Clock(threading.Event):
        now = 0.0

        def monotonic(self):
            return self.now

        def process_time(self):
            return 4.8

        def wait(self, seconds):
            self.now += 0 if self.is_set() else seconds
            return self.is_set()

    monkeypatch.setattr(spare_core, "time", clock := Clock())
    monkeypatch.setattr(spare_core, "_cores", lambda: {0, 1})
    core = spare_core.SpareCore(os.getpid(), clock)
    core._reading = lambda: (clock.now, clock.now * idle_cores, clock.now * training_cores)
    for expected in [*waits, 0]:
        if not expected:
            clock.set()  # `fit` is over, and waits for the writer.
        began = clock.now
        core.wait()
        assert clock.now - began == pytest.approx(expected, abs=0.5)
