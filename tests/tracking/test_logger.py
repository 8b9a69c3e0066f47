"""The logger on a real SQLite store."""

import math
import os
import pickle
import shutil
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl

import perfkit
from perfkit import PerfkitError, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.plans import resolve_plan
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store
from perfkit.trainer.run_log import RunLog
from tests.support.profiling import Regression, fit, loader, make_trainer
from tests.support.tracking import REPOSITORY, only_run, runs_in, spools, steps_of

pytest.importorskip("mlflow")
slow = pytest.mark.slow


class Tuned(Regression):
    def __init__(self, width=8, options=None):
        super().__init__(width)
        self.save_hyperparameters()


class Plans(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        log = RunLog(trainer)
        log.log_params({"budget": 0.5})
        log.log_artifact("plans/a.json", "old")
        log.log_artifact("plans/a.json", "new")


def writers():
    return [
        child for child in psutil.Process().children() if "perfkit.tracking.writer" in str(child.cmdline())
    ]


@slow
def test_a_fit_is_whole_in_the_store_when_it_returns(client):
    logger = mlflow_logger("a/b 'c'", run_name="<first>", tags={"team": 7}, log_model=True)
    assert isinstance(logger, pl.loggers.MLFlowLogger)
    model = Tuned(options={"depth": 2, "note": "x" * 300})
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 1}
    trainer = fit(StepProfiler(), Plans(), model=model, logger=logger, **options)
    assert not spools() and not writers()

    run = only_run(client, "a/b 'c'")
    assert (run.info.run_id, run.info.experiment_id) == (logger.run_id, logger.experiment_id)
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("<first>", "FINISHED", "7")
    assert steps_of(client, run, "train_loss") == steps_of(client, run, "time/step_ms") == list(range(10))
    assert {"summary/peak_mib", "system/cpu_utilization_percentage"} <= set(run.data.metrics)
    expected = {
        "model": "Tuned",
        "batch_size": "4",
        "budget": "0.5",
        "options/depth": "2",
        "options/note": "x" * 300,
    }
    assert expected.items() <= run.data.params.items()
    artifacts = Path("mlruns/artifacts", run.info.run_id, "artifacts")
    assert (artifacts / "plans/a.json").read_text() == "new"
    assert "&lt;first&gt;" in (artifacts / "report.html").read_text() and "summary/fit_s" in run.data.metrics
    assert (artifacts / "profile/modules.svg").exists()
    assert list(artifacts.glob("**/epoch=0-step=10/epoch=0-step=10.ckpt"))  # Lightning 2.4 nests it.
    assert Path(trainer.checkpoint_callback.best_model_path).is_relative_to(Path("mlruns").absolute())
    assert [path.name for path in Path().iterdir()] == ["mlruns"]
    assert logger.experiment.get_run(logger.run_id).info.status == "FINISHED"
    assert pickle.loads(pickle.dumps(logger)).run_id == logger.run_id


@slow
def test_the_other_lightning_package_takes_the_logger_and_uploads_its_checkpoints(client):
    package = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    logger = mlflow_logger("other", log_model="all")
    assert isinstance(logger, package.loggers.MLFlowLogger)
    options = {"package": package, "max_steps": 2, "enable_checkpointing": True, "limit_val_batches": 0}
    fit(StepProfiler(), model=BoringModel(), data=BoringModel().train_dataloader(), logger=logger, **options)
    run = only_run(client, "other")
    assert run.info.status == "FINISHED" and run.data.params["model"] == "BoringModel"
    assert list(Path("mlruns/artifacts", run.info.run_id).rglob("epoch=0-step=2.ckpt"))


@slow
def test_a_stock_logger_gets_everything_through_the_spool_even_if_the_fit_raises(client):
    class Failing(Regression):
        def on_train_epoch_end(self):
            raise ZeroDivisionError

    logger = pl.loggers.MLFlowLogger("stock", tracking_uri="sqlite:///mlruns/mlflow.db")
    with pytest.raises(ZeroDivisionError):
        fit(Plans(), StepProfiler(), model=Failing(), logger=logger)
    run = only_run(client, "stock")
    assert run.info.status == "FAILED" and not spools()
    assert steps_of(client, run, "time/step_ms") == list(range(10))
    assert {"summary/step_ms", "system/cpu_utilization_percentage"} <= set(run.data.metrics)
    assert [file.path for file in client.list_artifacts(run.info.run_id, "plans")] == ["plans/a.json"]


@slow
@pytest.mark.parametrize("how", ["by checkpoint", "by id", "logger alone"])
def test_resuming_continues_the_run(client, how):
    def trainer(steps, **naming):
        logger = mlflow_logger("resume", **naming)
        logger.log_hyperparams({"max_steps": steps})
        callbacks = [] if how == "logger alone" else [StepProfiler(), Plans()]
        return make_trainer(*callbacks, logger=logger, max_steps=steps, max_epochs=None, log_every_n_steps=1)

    first = trainer(3)
    first.fit(Regression(), loader())
    first.save_checkpoint("three.ckpt")
    second = trainer(6, run_id=first.logger.run_id if how == "by id" else None)
    second.fit(Regression(), loader(), ckpt_path="three.ckpt")

    run = only_run(client, "resume")
    assert run.info.status == "FINISHED" and second.logger.run_id == run.info.run_id
    assert steps_of(client, run, "train_loss") == list(range(6))
    assert (run.data.params["max_steps"], run.data.tags["perfkit.changed.max_steps"]) == ("3", "6")
    if how != "logger alone":
        assert steps_of(client, run, "time/step_ms") == list(range(6))
    if how == "by checkpoint":
        trainer(6, run_name="branch").fit(Regression(), loader(), ckpt_path="three.ckpt")
        assert len(runs_in(client, "resume")) == 2


@slow
def test_odd_keys_and_values_cost_nothing_else(client):
    with pytest.warns(PerfkitWarning) as caught, TrackedRun("odd") as run:
        run.log_metrics(
            {"acc@1": 1, "memory/cuda:0/x": 2, "../a//b/": 3, "k" * 300: 4, "nan": math.nan, "text": "no"}
        )
        run.log_metrics({"far": 1.0}, step=3)
        run.log_params({"a[0]": "é" * 7000, "": "\udc80"})
        run.log_artifact("../outside", "x")
    assert len(caught) == 2
    data = only_run(client, "odd").data
    assert {
        "acc_1": 1,
        "memory/cuda:0/x": 2,
        "_/a/_/b/_": 3,
        "k" * 250: 4,
        "far": 1,
    }.items() <= data.metrics.items()
    assert math.isnan(data.metrics["nan"]) and data.params == {"a_0_": "é" * 6000, "_": "?"}


@slow
def test_plans_load_from_a_run_also_after_the_folder_has_moved(client, monkeypatch):
    sample = next((REPOSITORY / "tests/samples").glob("*placement*.json"))
    plan = perfkit.load_plan(sample)
    with TrackedRun("plans") as run:
        run.log_artifact("plans/placement.json", plan.to_json())
    uri = f"runs:/{run.ids()[0]}/plans/placement.json"
    Path("elsewhere").mkdir()
    shutil.move("mlruns", "elsewhere")
    monkeypatch.chdir("elsewhere")

    assert (
        perfkit.load_plan(uri)
        == resolve_plan(uri, PlacementPlan)
        == resolve_plan(plan, PlacementPlan)
        == plan
    )
    with pytest.raises(PerfkitError, match=r"is a PlacementPlan\. Give a CheckpointPlan"):
        resolve_plan(uri, perfkit.CheckpointPlan)
    for wrong, message in [
        (uri.replace("placement", "other"), "no such file.*plans/placement.json"),
        (f"runs:/{'0' * 32}/plans/placement.json", "no such run"),
        ("runs:/", "not a run's file"),
        (7, "not a plan's source"),
    ]:
        with pytest.raises(PerfkitError, match=message):
            perfkit.load_plan(wrong)


@slow
def test_a_deleted_experiment_gets_a_successor(client):
    client.delete_experiment(client.create_experiment("gone"))
    with pytest.warns(PerfkitWarning, match="was deleted"), TrackedRun("gone") as run:
        run.log_metrics({"x": 1})
    assert only_run(client, "gone (2)").data.metrics["x"] == 1


def test_the_store_is_the_argument_then_the_variable_then_mlruns(monkeypatch):
    assert Store.chosen().database == Path("mlruns/mlflow.db").absolute()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", " http://me:secret@127.0.0.1:1 ")
    assert str(Store.chosen()) == "http://***@127.0.0.1:1"
    assert Store.chosen("sqlite:///a.db").database == Path("a.db").absolute()


def test_making_a_logger_touches_nothing():
    logger = mlflow_logger("../up")
    assert (logger.name, len(logger.version), logger.experiment is not None) == ("_._up", 32, True)
    logger.finalize("success")
    assert not list(Path().iterdir()) and not writers()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"tracking_uri": "localhost:5000"}, "http://host:5000"),
        ({"tracking_uri": "127.0.0.1:5000"}, "has no scheme"),
        ({"tracking_uri": "arn:aws:sagemaker:nowhere:0:mlflow-tracking-server/x"}, "sagemaker-mlflow"),
        ({"run_id": " ", "tracking_uri": "http://127.0.0.1:1"}, "use run_name"),
        ({"tracking_uri": "sqlite://x.db"}, "names no database file"),
        ({"run_id": "my run"}, "use run_name"),
        ({"log_model": "best"}, '"all"'),
        ({"tags": ["a"]}, "not a mapping"),
        ({"experiment": " "}, "not a name"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, remedy):
    with pytest.raises(PerfkitError, match=remedy):
        mlflow_logger(**{"experiment": "e"} | options)


def test_an_old_file_store_is_pointed_out():
    from mlflow.cli import cli

    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").touch()
    remedy = "mlflow migrate-filestore --source" if "migrate-filestore" in cli.commands else "tracking_uri="
    with pytest.warns(PerfkitWarning, match=remedy):
        mlflow_logger("e")


@pytest.mark.parametrize("uri", ["file:./files", "./files"])
def test_the_file_store_is_refused_only_where_mlflow_refuses_it(uri):
    from mlflow import MlflowClient, MlflowException

    try:
        MlflowClient(Path("trial").absolute().as_uri())
    except MlflowException:
        with pytest.raises(PerfkitError, match=r"sqlite:///mlruns/mlflow\.db.*migrate-filestore"):
            mlflow_logger("e", tracking_uri=uri)
    else:
        assert mlflow_logger("e", tracking_uri=uri).run.store.file_store == Path("files").absolute()


@slow
def test_a_file_store_that_is_allowed_holds_nothing_but_experiments(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = mlflow_logger("files", tracking_uri="mlruns")
    fit(logger=logger, enable_checkpointing=True, log_every_n_steps=1)
    assert "train_loss" in only_run(logger.experiment, "files").data.metrics
    assert set(os.listdir("mlruns")) <= {".trash", "models", "0", logger.experiment_id}
