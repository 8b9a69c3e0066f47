"""A run holds what it takes to repeat it, and MLflow's own calls and autologging find it."""

import json
import os
from importlib import metadata
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI

from perfkit import PerfkitError, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking.store import Store
from perfkit.trainer.cli_config import config_text
from tests.support.profiling import QUIET, loader, make_trainer, same_weights
from tests.support.tracking import artifacts_of, only_run, ready_store, runs_in, steps_of
from tests.tracking.best_models import INPUT, Scored, train

mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.usefixtures("quick_writer")


@pytest.fixture(autouse=True)
def _no_seed_stays(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "")  # So that it is removed again.
        monkeypatch.delenv(name)


class Seeded(pl.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.net, self.lr = torch.nn.Linear(4, 1), lr

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def train_dataloader(self):
        return loader(8, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_each_run_of_lightning_cli_holds_the_config_that_repeats_it(client, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    logger = {"class_path": "perfkit.mlflow_logger", "init_args": {"experiment": "cli", "save_dir": "mlruns"}}
    trainer = QUIET | {"max_epochs": 1, "accelerator": "cpu", "logger": logger}
    clis = [
        LightningCLI(Seeded, args={"fit": {"trainer": trainer, "model": {"lr": lr}}}) for lr in (0.1, 0.2)
    ]
    for cli in clis:
        text = artifacts_of(client.get_run(cli.trainer.logger.run_id))["config.yaml"]
        assert f"lr: {cli.model.lr}" in text.decode()
        file = Path("mlruns/cli", cli.trainer.logger.version, "config.yaml")
        assert file.read_bytes() == text
    again = LightningCLI(Seeded, args=["fit", "--config", str(file)])
    assert same_weights(again.model, clis[1].model) and not same_weights(again.model, clis[0].model)
    assert len(runs_in(client, "cli")) == 3 and not Path("mlruns/config.yaml").exists()

    (saver,) = [it for it in again.trainer.callbacks if hasattr(it, "parser")]
    saver.config.trainer.logger.init_args.tracking_uri = uri = "http://me:made-up@127.0.0.1:1"
    assert "tracking_uri: http://127.0.0.1:1\n" in config_text(saver, Store(uri))


def test_a_run_has_the_seed_the_settings_and_the_versions(client):
    pl.seed_everything(7, workers=True)
    logger = mlflow_logger("e")
    logger.log_hyperparams({"max_steps": "mine"})
    stopping = pl.callbacks.EarlyStopping("score")
    train(logger, Scored(), 1, gradient_clip_val=0.5, limit_train_batches=1, also=[stopping, StepProfiler()])
    run = only_run(client, "e")
    expected = {
        "seed": "7",
        "torch_seed": "0",
        "seed_workers": "True",
        "max_epochs": "1",
        "max_steps": "mine",
    }
    expected |= {"gradient_clip_val": "0.5", "limit_train_batches": "1", "deterministic": "False"}
    expected |= {"callbacks": "EarlyStopping", "numpy_version": metadata.version("numpy")}
    assert expected.items() <= run.data.params.items() and not any("changed" in it for it in run.data.tags)
    assert f"mlflow=={mlflow.__version__}" in artifacts_of(run)["requirements.txt"].decode().split()

    del os.environ["PL_GLOBAL_SEED"]
    model = Scored()
    torch.manual_seed(11)
    make_trainer(logger=mlflow_logger("predicts")).predict(model, [INPUT])
    assert only_run(client, "predicts").data.params["seed"] == "11"


def test_a_run_and_its_checkpoint_folder_name_each_other(client):
    folder = Path(train(mlflow_logger("e", run_name="first"), epochs=1).checkpoint_callback.dirpath)
    run, note = only_run(client, "e"), json.loads((folder.parent / "run.json").read_text())
    assert (note["run_id"], note["run_name"], note["version"]) == (run.info.run_id, "first", 1)
    assert run.data.tags["perfkit.checkpoint_dir"] == str(folder)


def test_mlflows_own_calls_find_the_run_and_a_later_logger_still_chooses_its_store(client, monkeypatch):
    logger = train(mlflow_logger("e"), epochs=1).logger
    assert len(mlflow.search_runs(experiment_names=["e"])) == 1
    with mlflow.start_run(run_id=logger.run_id):
        mlflow.log_metric("later", 1)
    assert only_run(client, "e").data.metrics["later"] == 1 and os.listdir() == ["mlruns"]

    ready_store("other")  # It holds the database that MLflow uses by itself.
    monkeypatch.chdir("other")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    ready_store()
    second = mlflow_logger("e")
    assert "MLFLOW_TRACKING_URI" not in os.environ
    assert mlflow.get_run(second.run_id) and second.run.store.folder == Path("mlruns").absolute()
    second.finalize()
    monkeypatch.chdir("..")
    assert mlflow_logger("e").run.store.uri == client.tracking_uri


def test_the_stock_loggers_other_arguments():
    client = ready_store("kept").client()
    options = {"save_dir": Path("kept"), "prefix": "net", "checkpoint_path_prefix": "a/b", "log_model": True}
    trainer = train(mlflow_logger("e", artifact_location="files", **options), epochs=1, also=[StepProfiler()])
    run = only_run(client, "e")
    assert {"net-score", "time/step_ms"} <= set(run.data.metrics) and "score" not in run.data.metrics
    assert Path("files", run.info.run_id, "artifacts/a/b/epoch=0-step=1/epoch=0-step=1.ckpt").is_file()
    assert Path(trainer.checkpoint_callback.dirpath).is_relative_to(Path("kept/e").absolute())
    assert not list(Path().glob("mlruns/*"))
    with pytest.warns(PerfkitWarning, match="artifact_location has no effect"):
        train(mlflow_logger("e", artifact_location="others", save_dir="kept"), epochs=1)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"best_model": "a/b"}, "a name to register"),
        ({"best_model": ""}, "a name to register"),
        ({"best_model": 1}, "Give True"),
        ({"prefix": 3}, "Give a string"),
        ({"checkpoint_path_prefix": "../up"}, "relative path"),
        ({"save_dir": "s3://bucket"}, "not a local folder"),
        ({"artifact_location": ["a"]}, "Give a string"),
    ],
)
def test_bad_arguments_are_refused(options, remedy):
    with pytest.raises(PerfkitError, match=remedy):
        mlflow_logger("e", **options)


def test_autolog_shares_the_run_also_when_it_is_resumed_or_interrupted(client):
    class Interrupts(pl.Callback):
        def on_train_end(self, trainer, module):
            raise SystemExit

    logger = mlflow_logger("e", run_name="mine")
    mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    try:
        first = train(logger, epochs=2)
        run = only_run(client, "e")
        assert (run.info.run_name, run.info.status) == ("mine", "FINISHED")
        assert {"optimizer_name", "optimizer"} <= set(run.data.params)  # autologging's, and perfkit's
        assert {"model_summary.txt", "requirements.txt"} <= set(artifacts_of(run))
        with pytest.raises(SystemExit):
            path = first.checkpoint_callback.best_model_path
            train(mlflow_logger("e"), epochs=3, ckpt_path=path, also=[Interrupts()])
    finally:
        mlflow.pytorch.autolog(disable=True)
    run = only_run(client, "e")
    assert run.info.status == "KILLED" and steps_of(client, run, "score") == [0, 1, 2]
    assert not runs_in(client, "Default") and not mlflow.active_run() and "MLFLOW_RUN_ID" not in os.environ
