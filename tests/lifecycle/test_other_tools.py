"""Every callback at once, beside Lightning's and MLflow's own tools. Each trains as it does without them."""

import warnings
from importlib import import_module
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI

import perfkit
from perfkit import ActivationCheckpointing, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from tests.lifecycle.support import STEPS, WithData, assert_they_acted, full_trainer, plain_trainer, trained
from tests.support.profiling import same_weights
from tests.support.tracking import only_run, ready_store, spawning, spools, steps_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::perfkit.errors.PerfkitWarning")]
CONFIG = """
seed_everything: false
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  logger:
    class_path: pytorch_lightning.loggers.CSVLogger
    init_args: {save_dir: logs}
  strategy:
    class_path: perfkit.PlacementStrategy
    init_args: {placement: {"": CPU, model.3: 0}, devices: [cpu]}
  callbacks:
    - class_path: perfkit.StepProfiler
    - class_path: perfkit.ActivationCheckpointing
      init_args: {budget: 60%, max_memory: 6 gb}
    - class_path: perfkit.PlacementTuner
      init_args: {trials: 2}
"""


def from_yaml(path, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["train"])
    warnings.filterwarnings("ignore", "PlacementTuner has nothing to tune")
    return LightningCLI(WithData, args=[*arguments, "--config", str(path)], run=bool(arguments))


def test_lightning_cli_and_the_config_that_it_saves(monkeypatch):
    plain = trained(plain_trainer())
    Path("config.yaml").write_text(CONFIG)
    Path("planned.yaml").write_text(
        CONFIG.replace(
            "budget: 60%, max_memory: 6 gb", "plan: logs/lightning_logs/version_0/plans/checkpoint.json"
        )
    )
    for path in ("config.yaml", "logs/lightning_logs/version_0/config.yaml", "planned.yaml"):
        cli = from_yaml(path, monkeypatch, "fit")
        assert same_weights(cli.model, plain)
        assert_they_acted(cli.trainer)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("PlacementStrategy", "{placement: auto, devices: 1}"),
        ("PipelineStrategy", "{split: [model.4], microbatches: 2, schedule: gpipe}"),
        ("LayerParallelStrategy", "{plan: {model.0.0: filter}}"),
    ],
)
def test_lightning_cli_builds_each_strategy(monkeypatch, name, arguments):
    strategy = f"{{class_path: perfkit.{name}, init_args: {arguments}}}"
    Path("config.yaml").write_text(
        f"{{seed_everything: false, trainer: {{accelerator: cpu, strategy: {strategy}}}}}"
    )
    assert type(from_yaml("config.yaml", monkeypatch).trainer.strategy) is getattr(perfkit, name)


def test_the_learning_rate_finder():
    def found_and_trained(trainer):
        model = WithData()
        finder = pl.tuner.Tuner(trainer).lr_find(model, num_training=5, max_lr=0.1, update_attr=False)
        trainer.fit(model)
        return finder.results, model

    client = ready_store().client()
    trainer = full_trainer(logger=mlflow_logger("finder"))
    (expected, plain), (results, model) = found_and_trained(plain_trainer()), found_and_trained(trainer)
    assert results == expected and len(results["loss"]) == 5 and same_weights(model, plain)
    assert_they_acted(trainer)
    assert steps_of(client, only_run(client, "finder"), "time/step_ms") == list(range(STEPS))


def test_fast_dev_run_logs_nothing():
    trainer = full_trainer(fast_dev_run=True, logger=mlflow_logger("dev"))
    assert same_weights(trained(trainer), trained(plain_trainer(fast_dev_run=True)))
    assert_they_acted(trainer, batches=1)
    assert not list(Path().iterdir())


def test_lightnings_torch_profiler_still_gets_its_trace():
    trainer = full_trainer(profiler=pl.profilers.PyTorchProfiler(".", "profile"))
    with pytest.warns(PerfkitWarning, match="nother torch profiler"):
        model = trained(trainer)
    assert same_weights(model, trained(plain_trainer()))
    assert_they_acted(trainer)
    assert any("training_step" in trace.read_text() for trace in Path().glob("*.json"))


def test_autolog_can_save_the_model(monkeypatch):
    client = ready_store().client()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # So that it is removed again.
    # The real call pickles too, and then spends long on finding the model's requirements.
    mlflow, flavor = import_module("mlflow"), import_module("mlflow.pytorch")
    monkeypatch.setattr(flavor, "log_model", lambda model, **options: torch.save(model, "model.pt"))
    plain, trainer = trained(plain_trainer()), full_trainer(logger=False)
    mlflow.set_tracking_uri(client.tracking_uri)
    flavor.autolog(checkpoint_monitor=None, checkpoint_save_best_only=False)
    try:
        model = trained(trainer)
    finally:
        flavor.autolog(disable=True)
        mlflow.set_tracking_uri(None)
    assert same_weights(model, plain) and same_weights(torch.load("model.pt", weights_only=False), plain)
    assert_they_acted(trainer)
    assert "train_loss" in only_run(client, "Default").data.metrics


class Seeded(pl.Callback):
    def on_fit_start(self, trainer, module):
        torch.manual_seed(trainer.global_rank)  # A new process draws its own seed.


def test_ddp_spawn_trains_and_resumes_within_the_budget():
    def spawned(*callbacks, ckpt_path=None, **options):
        callbacks += (Seeded(),)
        with spawning() as strategy:
            options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
            return trained(plain_trainer(callbacks=list(callbacks), **options), ckpt_path=ckpt_path)

    def ours(**options):
        callbacks = StepProfiler(), ActivationCheckpointing(0.6), pl.callbacks.ModelCheckpoint(".", "end")
        return spawned(*callbacks, logger=mlflow_logger("spawn"), enable_checkpointing=True, **options)

    client = ready_store().client()
    assert same_weights(ours(), spawned())
    ours(ckpt_path="end.ckpt", max_epochs=2)
    run = only_run(client, "spawn")
    assert steps_of(client, run, "time/step_ms") == list(range(2 * STEPS)) and not spools()
    assert steps_of(client, run, "checkpoint/solve_s") == [0]
    assert max(steps_of(client, run, "checkpoint/measured_activation_mib")) >= STEPS
    figures = run.data.metrics
    assert figures["checkpoint/measured_activation_mib"] <= 0.6 * figures["checkpoint/plain_activation_mib"]
    noted = [tag for tag in run.data.tags if tag.startswith(("perfkit.changed.", "perfkit.source"))]
    assert noted == ["perfkit.changed.max_epochs"]
