"""Files that an earlier perfkit wrote, with tests/samples/write.py, still open, and its fits still resume."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import perfkit
from perfkit.errors import PerfkitWarning
from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.tuning_state import TuningState
from perfkit.tracking.spool import ROOT_NAME, Spool
from tests.samples.write import ON_TWO_RANKS, STEPS, fit, options_of
from tests.support.ranks import on_ranks
from tests.support.readers import READERS, SAMPLES
from tests.support.tracking import artifacts_of, deliver, only_run, ready_store, steps_of
from tests.support.tracking import perfkit as command

STORED = SAMPLES / "c6ff29c"
FILES = {  # each with the sample whose reader it shares
    "run/artifacts/plans/checkpoint.json": "checkpoint-plan-v1.json",
    "run/artifacts/plans/graph.json": "step-graph-v1.json",
    "run/artifacts/profile/profile.json": "step-profile.json",
    "placement-plan.json": "placement-plan-v1.json",
    "pipeline-plan.json": "placement-plan-v1.json",
    "layer-parallel-plan.json": "parallel-plan-v1.json",
    "kernel-times.json": "kernel-times-v1.json",
    "tuning-state.json": "tuning-state-v1.json",
    "benchmark.json": "benchmark-v1.json",
    "bench-results.json": "bench-results-v1.json",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_opens(name):
    assert READERS[FILES[name]](STORED / name)


def test_the_device_graph_opens():
    assert DeviceGraph.load(STORED / "device-graph.json").names() == ["cpu"]


def resumed(name):
    """Returns the weights after one more epoch, and the plans of the strategy and the callbacks."""
    options = options_of(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(2, STORED / f"{name}.ckpt", **options)
    assert trainer.global_step == 2 * STEPS
    said = [str(warning.message) for warning in caught if warning.category is PerfkitWarning]
    assert not [text for text in said if "plans again" in text or "tunes again" in text]
    owners = trainer.strategy, *options.get("callbacks", ())
    plans = {type(owner).__name__: getattr(owner, "plan", None) for owner in owners}
    return trainer.lightning_module.state_dict(), plans


def assert_plain(weights):
    torch.testing.assert_close(weights, fit(2).lightning_module.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["callbacks", "placement", *ON_TWO_RANKS])
def test_a_checkpoint_resumes_without_perfkit(name):
    assert torch.load(STORED / f"{name}.ckpt", weights_only=True)["global_step"] == STEPS
    assert_plain(fit(2, STORED / f"{name}.ckpt").lightning_module.state_dict())


@pytest.mark.slow
def test_a_placed_fit_resumes_with_its_plan():
    weights, plans = resumed("placement")
    assert_plain(weights)
    assert plans["PlacementStrategy"] == perfkit.load_plan(STORED / "placement-plan.json")


@pytest.mark.slow
def test_a_tuned_pipeline_resumes_with_its_split():
    for weights, plans in on_ranks(2, resumed, "pipeline"):
        assert_plain(weights)
        assert plans["PipelineStrategy"].split == perfkit.load_plan(STORED / "pipeline-plan.json").split
        assert plans["PlacementTuner"].split == TuningState.load(STORED / "tuning-state.json").plan.split
        assert plans["ActivationCheckpointing"].recompute


@pytest.mark.slow
def test_a_layer_parallel_fit_resumes_with_its_plan():
    for weights, plans in on_ranks(2, resumed, "layer-parallel"):
        assert_plain(weights)
        assert plans["LayerParallelStrategy"] == perfkit.load_plan(STORED / "layer-parallel-plan.json")


@pytest.fixture
def client():
    return ready_store().client()


@pytest.fixture
def stored_run(client):
    """The run that callbacks.ckpt was saved in, put back into a store."""
    from mlflow.entities import Metric, Param

    run = json.loads((STORED / "run/run.json").read_bytes())
    experiment = client.create_experiment("sample", Path("mlruns/artifacts").absolute().as_uri())
    run_id = client.create_run(experiment, 1, run["tags"], "first").info.run_id
    points = [Metric(key, value, step, step) for key, own in run["series"].items() for step, value in own]
    client.log_batch(run_id, points, [Param(*item) for item in run["params"].items()])
    client.log_artifacts(run_id, STORED / "run/artifacts")
    client.set_terminated(run_id)
    return run_id


@pytest.mark.slow
def test_the_run_is_compared_and_gives_its_plan(stored_run):
    output, status = command("compare", "--experiment", "sample", "--csv", "runs.csv")
    assert status == 0 and "cannot be read" not in output and "first" in Path("runs.csv").read_text()
    assert perfkit.load_plan(f"runs:/{stored_run}/plans/checkpoint.json").recompute


@pytest.mark.slow
def test_a_logged_fit_resumes_in_its_run_with_its_recompute_plan(client, stored_run):
    weights, plans = resumed("callbacks")
    assert_plain(weights)
    plan = perfkit.load_plan(STORED / "run/artifacts/plans/checkpoint.json")
    assert plans["ActivationCheckpointing"] == plan
    assert steps_of(client, only_run(client, "sample"), "train_loss") == list(range(2 * STEPS))


@pytest.mark.slow
def test_the_spool_is_delivered(client):
    assert deliver(Spool(shutil.copytree(STORED / "spool", Path("mlruns", ROOT_NAME, "1").absolute()))) == []
    run = only_run(client, "sample")
    assert steps_of(client, run, "train_loss") == list(range(STEPS)) and run.data.params["budget"] == "0.6"
    assert "plans/checkpoint.json" in artifacts_of(run)
