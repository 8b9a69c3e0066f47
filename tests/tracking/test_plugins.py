"""Stores that come from MLflow plugins, through a stand-in for Databricks, SageMaker and Azure ML."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from perfkit import PerfkitError, load_plan, mlflow_logger
from perfkit.tracking.reading import latest_experiment_id
from perfkit.tracking.spool import METRICS, PARAMS
from perfkit.tracking.store import Store
from tests.support.profiling import Regression, fit, loader, make_trainer
from tests.support.tracking import REPOSITORY, deliver, only_run, perfkit, ready_store, spooled, steps_of

pytest.importorskip("mlflow")
pytestmark = pytest.mark.slow
ARN = "arn:aws:sagemaker:nowhere:0:mlflow-tracking-server/team"
AZURE = "azureml://stand-in.invalid/mlflow/v1.0/workspaces/team"
PLAN = REPOSITORY / "tests/samples/placement-plan-v1.json"
# MLflow loads its plugins while it is itself half imported.
ENTRY_POINT = """
def build(store_uri, artifact_uri):
    from tests.tracking.stand_in_store import StandIn
    return StandIn(store_uri, artifact_uri)
"""


@pytest.fixture
def client(monkeypatch):
    """Installs the plugin, and gives a plain client of its database."""
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

    from tests.tracking.stand_in_store import SCHEMES, StandIn

    package = Path("site/stand_in-1.dist-info").absolute()
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 1\n")
    (package.parent / "stand_in.py").write_text(ENTRY_POINT)
    lines = [f"{scheme} = stand_in:build" for scheme in SCHEMES]
    (package / "entry_points.txt").write_text("\n".join(["[mlflow.tracking_store]", *lines]))
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", f"{package.parent}:{REPOSITORY}")
    monkeypatch.setattr(registry, "_registry", registry._registry | dict.fromkeys(SCHEMES, StandIn))
    store = ready_store("hosted")
    monkeypatch.setenv("STAND_IN_URI", store.uri)
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    yield store.client()
    registry._get_store_with_resolved_uri.cache_clear()


def test_an_arn_and_a_run_id_of_any_form(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ARN)
    run_id = Store(ARN).client().create_run(client.create_experiment("hosted"), run_name="job").info.run_id
    logger = mlflow_logger("hosted", run_id=run_id)
    logger.run.log_artifact("plans/placement.json", PLAN.read_bytes())
    fit(logger=logger, max_steps=3, log_every_n_steps=1).save_checkpoint("three.ckpt")
    resumed = make_trainer(logger=mlflow_logger("hosted"), max_steps=5, max_epochs=None, log_every_n_steps=1)
    resumed.fit(Regression(), loader(), ckpt_path="three.ckpt")

    assert resumed.logger.run_id == run_id == resumed.logger.experiment.get_run(run_id).info.run_id
    assert steps_of(client, only_run(client, "hosted"), "train_loss") == list(range(5))
    assert load_plan(f"runs:/{run_id}/plans/placement.json") == load_plan(PLAN)
    for wanted in ([run_id], [run_id[:12]], ["job"], [run_id, "--experiment", "Default"]):
        output, status = perfkit("compare", *wanted)
        assert status == 0 and "job" in output and "cannot be read" not in output
    assert perfkit("ui") == (f"The store is a server, which has its own UI: {ARN}", 0)


def test_a_store_that_refuses_colons_gets_every_point_in_few_batches(client):
    points = [[METRICS, step, {"memory/cuda:0/peak_mib": step, "loss": 1}] for step in range(200)]
    spool = spooled(mlflow_logger("e", tracking_uri=AZURE).run.store.uri, "colons", *points)
    (notice,) = deliver(spool)
    run = only_run(client, "colons")
    assert "refuses `:`" in notice and Store(AZURE).client()._tracking_client.store.batches < 25
    assert (
        steps_of(client, run, "memory/cuda_0/peak_mib") == steps_of(client, run, "loss") == list(range(200))
    )

    for value in ("first", "second"):  # A resumed run changes a parameter.
        deliver(spooled(AZURE, "colons", [PARAMS, {"a:b": value}], run_key=run.info.run_id))
    deliver(spooled(AZURE, "colons", run_key=run.info.run_id, tags={"c:d": "tag"}))
    data = only_run(client, "colons").data
    assert data.params == {"a_b": "first"}
    assert (data.tags["perfkit.changed.a_b"], data.tags["c_d"]) == ("second", "tag")


def test_more_experiments_than_one_search_may_name(client):
    ids = [client.create_experiment(f"number {number}") for number in range(101)]
    for experiment, start in ((ids[0], 2), (ids[-1], 1)):
        client.create_run(experiment, start, run_name=f"run-{start}")
    output, status = perfkit("compare", "run-1", "run-2", "--tracking-uri", AZURE)
    assert status == 0 and "run-1" in output and "run-2" in output
    assert latest_experiment_id(Store(AZURE)) == ids[0]


def test_a_databricks_notebooks_token_reaches_the_writer(client, monkeypatch, host):
    from mlflow.legacy_databricks_cli.configure.provider import DatabricksConfig
    from mlflow.utils import databricks_utils

    from tests.tracking.stand_in_store import TOKEN

    login = DatabricksConfig.from_token(f"http://{host}", TOKEN)
    notebook = SimpleNamespace(get_config=lambda: login)
    monkeypatch.setattr(databricks_utils, "_dynamic_token_config_provider", notebook)
    monkeypatch.setitem(sys.modules, "dbruntime", SimpleNamespace())
    logger = mlflow_logger("/Shared/notebook", tracking_uri="databricks")
    logger.log_metrics({"x": 1})
    logger.finalize()
    assert only_run(client, "/Shared/notebook").data.metrics["x"] == 1

    monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
    with pytest.raises(PerfkitError, match="by its path, as in /Shared/resnet"):
        deliver(spooled("databricks", "resnet", [METRICS, 0, {"x": 1}]))
