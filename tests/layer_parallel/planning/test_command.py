"""`perfkit parallelize`, and the plan that it writes."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from perfkit import ParallelPlan, PerfkitError, load_plan
from perfkit.cli import build_app
from perfkit.formats.parallel_plan import PlannedLayer, Split
from perfkit.layer_parallel.command import search, sources
from perfkit.layer_parallel.command.request import ParallelizeRequest
from perfkit.layer_parallel.picture import parallel_svg
from perfkit.recompute.model_tracing import trace_model
from perfkit.tracking.run import TrackedRun
from tests.layer_parallel.planning.support import SAMPLES

MODEL = "tests.layer_parallel.planning.support:small_task"
PROFILE = "--profile", SAMPLES / "small.prof"


def parallelize(*arguments):
    result = CliRunner().invoke(build_app(), ["parallelize", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def log_nothing(monkeypatch):
    class Silent(TrackedRun):
        def _append(self, *lines, deliver=False): ...
        def _add_artifact(self, path, write): ...

    monkeypatch.setattr(search, "TrackedRun", Silent)


@pytest.mark.slow
def test_the_plan_is_printed_saved_and_logged_with_its_picture():
    found = json.loads(parallelize(MODEL, "--devices", 4, *PROFILE, "--json", "--output", "plan.json").stdout)
    assert (found["bandwidth_bytes_per_us"], found["latency_us"], found["batch_size"]) == (266_000, 40, 8)
    assert 0 < found["planned_ms"] <= found["searches_ms"]["jia"] <= found["data_parallel_ms"]
    assert 1 <= found["devices_used"] <= 4
    assert "gelu" in found["estimated"]["net.4"] and "net.0" not in found["estimated"]
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("perfkit-parallelize").experiment_id])
    assert run.data.metrics["parallel/predicted_ms"] == found["planned_ms"]
    assert run.data.metrics["parallel/data_parallel_ms"] == found["data_parallel_ms"]
    assert load_plan(f"runs:/{run.info.run_id}/plans/parallel.json") == load_plan("plan.json")
    ElementTree.parse(client.download_artifacts(run.info.run_id, "plans/parallel.svg", "."))


def test_the_table_has_each_layer_each_search_and_what_was_estimated(log_nothing):
    text = parallelize(MODEL, "--devices", 2, *PROFILE, "--batch-size", 4).stdout
    for expected in (
        "batch 4",
        "net.0",
        "net.2:pool",
        "net.6",
        "data parallel",
        "chain",
        "Jia",
        "multi-chain",
    ):
        assert expected in text
    assert "Missing from the profile" in text and "gelu in 1 layer" in text and "passed over: lstm" in text


def test_without_a_profile_layers_are_timed_here_and_a_slow_link_spares_the_classifier(log_nothing):
    found = json.loads(parallelize(MODEL, "--devices", 2, "--bandwidth", "1MB/s", "--json").stdout)
    assert found["latency_us"] > 0 and not found["estimated"]
    assert found["planned_ms"] < found["data_parallel_ms"]
    assert next(layer for layer in found["layers"] if layer["name"] == "net.4")["split"]["by"] != "sample"


def test_configurations_are_counted_for_each_device_count():
    rows = json.loads(parallelize(MODEL, "--devices", 4, "--configurations", "--json").stdout)[
        "configurations"
    ]
    assert [(row["devices"], row["most_in_a_layer"]) for row in rows] == [(1, 1), (2, 6), (4, 10)]
    assert "Combinations" in parallelize(MODEL, "--devices", 4, "--configurations").stdout


@pytest.mark.parametrize(
    ("bandwidth", "latency"),
    [("12500", "40"), (" 12.5 gb/s ", "40 µs"), ("100Gb/s", "0.04ms"), ("100Gbps", "4e-5s")],
)
def test_links_as_people_type_them(bandwidth, latency):
    request = ParallelizeRequest.checked(MODEL, 2, None, None, bandwidth, latency, None)
    assert (request.bandwidth, request.latency_ms) == pytest.approx((12.5e6, 0.04))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--devices", "0"),
        ("--devices", "5000"),
        ("--batch-size", "0"),
        ("--bandwidth", "0"),
        ("--bandwidth", "50kB/s"),
        ("--bandwidth", "fast"),
        ("--latency", "-1"),
        ("--latency", "nan"),
        ("--amplification-limit", "0.5"),
        ("--amplification-limit", "nan"),
        ("--profile", "absent.prof"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_loaded(option, value):
    with pytest.raises(PerfkitError, match=value if option == "--profile" else option):
        parallelize("no.such:model", "--devices", 2, option, value)


def test_the_sample_plan_opens_and_prints():
    plan = load_plan(SAMPLES / "parallel-plan-v1.json")
    assert isinstance(plan, ParallelPlan)
    assert plan.splits()["classifier", "linear", 0] == Split(by="filter", devices=2)
    assert "sample over 0-1: features\n  filter over 0-1: classifier" in str(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": {"by": "sample", "devices": 2, "first": 1}}, "the devices are 0 to 1"),
        ({"split": {"by": "depth", "devices": 2}}, "'height'"),
        ({"split": {"by": "single", "devices": 2}}, "for one device"),
        ({"inputs": [2]}, "does not come before"),
        ({"module": "features", "op": " Conv "}, "given twice"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(change, message):
    data = json.loads((SAMPLES / "parallel-plan-v1.json").read_text())
    data["layers"][2] |= change
    with pytest.raises(PerfkitError, match=message):
        ParallelPlan.from_data(data, "plan.json")


def test_a_plan_without_times_is_drawn_and_its_names_stay_text():
    layer = PlannedLayer(module="<b>$x^$\x1b", op="conv", split=Split(by="single"))
    ElementTree.fromstring(parallel_svg(ParallelPlan(model="a -- <i>", devices=1, layers=[layer])))


def test_a_torchvision_model_is_traced_once_for_any_batch_size(monkeypatch, tmp_path):
    traces, step = [], trace_model(MODEL, None)
    monkeypatch.setattr(sources, "_trace", lambda *arguments: traces.append(arguments) or step)
    first, second = (sources.network_of("alexnet", size) for size in (None, 64))
    assert (first.batch_size, second.batch_size, len(traces)) == (32, 64, 1)
    next((tmp_path / "cache").glob("step-graph*")).write_text("{")
    assert sources.network_of("AlexNet", None) == first and len(traces) == 2
