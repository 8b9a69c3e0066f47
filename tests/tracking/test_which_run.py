"""Each fit lands in the right run, and each run keeps one checkpoint folder."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import perfkit
from perfkit import ActivationCheckpointing, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.trainer.run_settings import hashes, settings_of
from tests.support.profiling import Regression, loader, make_trainer
from tests.support.ranks import on_ranks
from tests.support.tracking import WriterInProcess, artifacts_of, only_run, ready_store, runs_in, steps_of

mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.usefixtures("quick_writer")


class Overfits(Regression):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.epochs = []

    def training_step(self, batch, batch_idx):
        self.epochs.append(self.current_epoch)
        self.log("score", [3.0, 1.0, 5.0, 6.0][self.current_epoch])
        return self.loss(batch)


def train(logger, epochs, ckpt_path=None, *savers, model=None, **options):
    savers = savers or [ModelCheckpoint(monitor="score", save_last=True)]
    options |= {"enable_checkpointing": True, "max_epochs": epochs, "log_every_n_steps": 1}
    trainer = make_trainer(*savers, logger=logger, **options)
    trainer.fit(model or Overfits(), loader(4 * trainer.world_size), ckpt_path=ckpt_path)
    return trainer


def folders():
    return list(Path("mlruns").glob("*/*/checkpoints"))


@pytest.mark.parametrize("how", ["by id", "by id, unnoted", "by path", "by path, moved", "by both, moved"])
def test_a_resumed_run_keeps_its_folder_and_its_best_checkpoint(client, monkeypatch, how):
    first = train(mlflow_logger("e"), 2)
    run_id = None if "path" in how else first.logger.run_id
    last = "last" if "id" in how else os.path.relpath(first.checkpoint_callback.last_model_path)
    if "unnoted" in how:  # as for a run of an earlier release
        shutil.rmtree("mlruns/.perfkit-runs")
    if "moved" in how:
        shutil.move("mlruns", "elsewhere/mlruns")
        monkeypatch.chdir("elsewhere")
        client = perfkit.tracking.store.Store.chosen().client()
    second = train(mlflow_logger("e", run_id=run_id), 4, last, enable_model_summary=False)

    saver = second.checkpoint_callback
    assert second.lightning_module.epochs == [2, 3] and second.logger.version == first.logger.version
    assert saver.best_model_score == 1 and Path(saver.best_model_path).is_file() and len(folders()) == 1
    run = only_run(client, "e")
    assert steps_of(client, run, "score") == [0, 1, 2, 3] and "perfkit.source_run" not in run.data.tags


def test_the_newest_of_a_released_runs_several_folders_is_found(client):
    first = train(mlflow_logger("e"), 1)
    train(
        mlflow_logger("e"),
        3,
        first.checkpoint_callback.last_model_path,
        ModelCheckpoint(Path("mlruns/e", "f" * 32, "checkpoints").absolute(), save_last=True),
    )
    train(mlflow_logger("e"), 1)  # Another run's is newer still.
    shutil.rmtree("mlruns/.perfkit-runs")
    assert mlflow_logger("e", run_id=first.logger.run_id).version == "f" * 32


def test_the_folder_is_found_while_the_store_is_down(client):
    first = train(mlflow_logger("e"), 1).logger
    run_id = first.run_id
    os.remove("mlruns/mlflow.db")
    assert mlflow_logger("e", run_id=run_id).version == first.version


def resume_on_a_rank(path):
    perfkit.tracking.supervisor.WriterProcess = WriterInProcess
    saver = train(mlflow_logger("e"), 4, path, strategy="ddp", devices=2).checkpoint_callback
    return saver.dirpath, float(saver.best_model_score)


@pytest.mark.slow
def test_every_rank_of_a_resumed_fit_has_the_runs_folder(client):
    saver = train(mlflow_logger("e"), 2).checkpoint_callback
    assert on_ranks(2, resume_on_a_rank, saver.last_model_path) == [(saver.dirpath, 1.0)] * 2
    assert only_run(client, "e").info.status == "FINISHED"


def test_other_settings_start_a_run_that_names_its_source(client):
    def logger(seed=0, **options):
        made = mlflow_logger("sweep", **options)
        made.log_hyperparams({"seed": seed, "resume": bool(folders())})
        return made

    first = train(logger(), 1)
    start = shutil.copy(first.checkpoint_callback.last_model_path, "start.ckpt")
    early = logger()
    assert early.run_id
    branches = [
        train(logger(), 2, start, model=Overfits(0.5)),
        train(logger(seed=1), 2, start),
        train(logger(), 2, start, gradient_clip_val=1),
        train(logger(run_name="named"), 2, start),
        train(early, 2, start),
    ]
    for branch in branches:
        run = client.get_run(branch.logger.run_id)
        assert steps_of(client, run, "score") == [1]
        assert run.data.tags["perfkit.source_run"] == first.logger.run_id
        assert run.data.tags["perfkit.source_checkpoint"] == start
    assert len(runs_in(client, "sweep")) == len(folders()) == 6
    assert train(logger(), 2, start).logger.run_id == first.logger.run_id
    assert train(logger(run_id=first.logger.run_id), 2, start, model=Overfits(0.5)).logger.version in str(
        first.checkpoint_callback.dirpath
    )
    assert len(runs_in(client, "sweep")) == 6


def test_a_checkpoint_of_version_1_continues_its_run_unless_a_hyperparameter_differs(client):
    first = train(mlflow_logger("e"), 1)
    checkpoint = torch.load(first.checkpoint_callback.last_model_path)
    del checkpoint["perfkit_run"]["settings"]
    checkpoint["perfkit_run"]["version"] = 1
    torch.save(checkpoint, "old.ckpt")
    assert train(mlflow_logger("e"), 2, "old.ckpt", model=Overfits(0.5)).logger.run_id != first.logger.run_id
    assert train(mlflow_logger("e"), 2, "old.ckpt").logger.run_id == first.logger.run_id


def test_perfkits_arguments_are_settings():
    def settings(*callbacks, **options):
        trainer = make_trainer(*callbacks, **options)
        trainer.strategy.connect(Overfits())
        return settings_of(trainer)

    half = settings(ActivationCheckpointing(0.5))
    assert half == settings(ActivationCheckpointing("50%"), perfkit.StepProfiler())
    assert settings() != half != settings(ActivationCheckpointing(0.4))
    placed = [settings(strategy=perfkit.PlacementStrategy(it)) for it in ("auto", "auto", {"": "cpu"})]
    assert placed[0] == placed[1] != placed[2]


def test_a_pipelines_arguments_are_settings():
    def settings(**options):
        trainer = make_trainer(strategy=perfkit.PipelineStrategy(**options))
        trainer.strategy.connect(Overfits())
        return settings_of(trainer)

    assert settings() == settings(timeout=60) != settings(microbatches=2)


def test_equal_objects_are_equal_settings_at_any_address():
    class Options:
        def __init__(self, rate):
            self.rate, self.act, self.weights = rate, lambda x: x, torch.ones(2)

    assert hashes({"a": Options(1)}) == hashes({"a": Options(1.0)}) != hashes({"a": Options(2)})


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_its_own_run_unless_the_run_has_begun(client, clone):
    logger = mlflow_logger("copies")
    logger.log_hyperparams({"horizon": 7})
    copies = [train(clone(logger), 1, model=Overfits(dropout)).logger for dropout in (0.2, 0.5)]
    assert len({logger.version, *(it.version for it in copies)}) == 3
    params = [client.get_run(it.run_id).data.params for it in copies]
    assert [(it["horizon"], it["dropout"]) for it in params] == [("7", "0.2"), ("7", "0.5")]
    assert clone(copies[0]).run_id == copies[0].run_id
    logger.finalize()


def test_each_savers_files_arrive_even_under_one_name(client):
    best, latest = ModelCheckpoint("a", "model", monitor="score"), ModelCheckpoint("b", "model")
    train(mlflow_logger("e", log_model=True), 3, None, best, latest)
    files = artifacts_of(only_run(client, "e"))
    uploaded = {content for path, content in files.items() if path.endswith("/model.ckpt")}
    assert uploaded == {Path("a/model.ckpt").read_bytes(), Path("b/model.ckpt").read_bytes()}
    assert len(uploaded) == 2 and sum(path.endswith("metadata.yaml") for path in files) == 2


def test_a_run_in_the_environment_is_joined_and_left_open(client, monkeypatch):
    run_id = client.create_run(client.create_experiment("project"), run_name="job").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    train(mlflow_logger("e", tags={"team": "vision"}), 2)
    run = only_run(client, "project")
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("RUNNING", "job", "vision")
    assert steps_of(client, run, "score") == [0, 1] and not runs_in(client, "e")


def test_an_active_run_is_joined_in_its_own_store_and_a_sweeps_other_fits_nest(client):
    theirs = ready_store("theirs")
    logger = mlflow_logger("e")  # made before the run is opened
    mlflow.set_tracking_uri(theirs.uri)
    try:
        with mlflow.start_run(experiment_id="0") as opened:
            first, second = (train(copy.deepcopy(logger), 1).logger for _ in range(2))
            assert train(logger, 1).logger.run_id == first.run_id == opened.info.run_id
            assert logger.experiment.get_run(logger.run_id).info.status == "RUNNING"
            with pytest.warns(PerfkitWarning, match="has a run of its own"):
                train(mlflow_logger("apart", tracking_uri=client.tracking_uri), 1)
    finally:
        mlflow.set_tracking_uri(None)
    nested = only_run(theirs.client(), "e")
    assert (nested.info.run_id, nested.data.tags["mlflow.parentRunId"]) == (second.run_id, logger.run_id)
    assert nested.info.status == only_run(client, "apart").info.status == "FINISHED"


def test_a_fit_that_fails_before_it_logs_marks_its_run(client):
    class Fails(pl.Callback):
        def setup(self, *args, **kwargs):
            raise ZeroDivisionError

    run_id = train(mlflow_logger("e"), 1).logger.run_id
    with pytest.raises(ZeroDivisionError):
        train(mlflow_logger("e", run_id=run_id), 2, None, Fails())
    assert client.get_run(run_id).info.status == "FAILED"
