"""`perfkit place` and `perfkit simulate`, and the files that they read and write."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from perfkit import BudgetError, PerfkitError, PlacementStrategy, load_plan
from perfkit.cli import build_app
from perfkit.formats.device_graph import DeviceGraph
from perfkit.placement.commands import place
from perfkit.tracking.run import TrackedRun
from tests.support import nets
from tests.support.placement import fit, loader, make, residual_net

SAMPLES = Path(__file__).parents[1] / "samples"
WHOLE = {"data": 1, "stem": 1, "mix": 1, "sum": 1, "pool": 1, "scores": 1, "softmax": 1}


@pytest.fixture(autouse=True)
def _log_nothing(monkeypatch):
    """One test runs the command in a process of its own, with a real store."""

    class Silent(TrackedRun):
        def _append(self, *lines, deliver=False): ...
        def _add_artifact(self, path, write): ...

    monkeypatch.setattr(place, "TrackedRun", Silent)


def perfkit(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def simulated(*arguments):
    return [json.loads(line) for line in perfkit("simulate", *arguments, "--json").stdout.splitlines()]


def real_model():
    return make(lambda: residual_net(32, 24)), (torch.randn(1024, 8), torch.randint(4, (1024,)))


@pytest.mark.slow
def test_a_search_is_an_mlflow_run_and_needs_no_torch(warm_start):
    from mlflow import MlflowClient

    warm_start("mlflow")
    arguments = {
        "steps": 120,
        "archive_log_period": 50,
        "score_save_period": 40,
        "plot_animation": True,
        "verbose": 5,
    }
    config = nets.write_config(optimizer="map-elites", arguments=arguments, log_dir="logs")
    code = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))"
    code += "; import perfkit.cli; perfkit.cli.main()"
    command = [sys.executable, "-c", code, "place", config, "--seed", "3", "--output", "plan.json"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (
        finished.stdout.endswith("False\n") and "120/120" in finished.stderr and "verbose" in finished.stderr
    )

    plan, client = load_plan("plan.json"), MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("perfkit-place").experiment_id])
    assert (run.info.status, run.data.params["seed"], run.data.params["steps"]) == ("FINISHED", "3", "120")
    assert (
        run.data.metrics["search/best_score"]
        == run.data.metrics["placement/predicted_ms"]
        == plan.predicted_ms
    )
    assert load_plan(f"runs:/{run.info.run_id}/plans/placement.json") == plan
    logged = {
        Path(file.path).name
        for folder in ("plans", "search")
        for file in client.list_artifacts(run.info.run_id, folder)
    }
    assert (
        logged == set(os.listdir("logs")) >= {"placement.svg", "archive.svg", "archive.gif", "timeline.svg"}
    )

    history = Path("logs/time_history.csv").read_text().splitlines()
    assert [row.split(", ")[0] for row in history] == ["step", "40", "80", "120"]
    header, best, *_ = Path("logs/archive_logs/step_000100.csv").read_text().splitlines()
    assert header == "niche; time; placement" and len(json.loads(best.split("; ")[2])) == 9
    assert Image.open("logs/archive.gif").n_frames == 2
    events = json.loads(Path("logs/timeline.trace.json").read_text())["traceEvents"]
    assert max(event["ts"] + event["dur"] for event in events if "ts" in event) == pytest.approx(
        plan.predicted_ms * 1000
    )
    for picture in Path("logs").glob("*.svg"):
        ElementTree.parse(picture)
        assert "mathdefault" not in picture.read_text()


def test_every_kind_of_placement_file_gives_the_same_line():
    arguments = {
        "generations": 4,
        "population_size": 10,
        "checkpoint_period": 2,
        "batches": 3,
        "pipeline_batches": 2,
    }
    config = nets.write_config(optimizer="GA", arguments=arguments)
    perfkit("place", config, "--output", "plan.json", "--output-net", "placed.json", "--log-dir", "logs")
    plan = load_plan("plan.json")
    assert sorted(os.listdir("logs/checkpoints")) == ["gen_0002.json", "gen_0004.json"]
    assert json.loads(Path("placed.json").read_text())["score"] == plan.predicted_ms
    files = (
        "plan.json",
        "placed.json",
        "logs/checkpoints/gen_0004.json",
        nets.write("bare.json", plan.placement),
    )
    line = {"makespan_ms": plan.predicted_ms, "peak_bytes": plan.predicted_peak_bytes, "overflow_bytes": 0}
    assert simulated(config, *files) == [line] * 4
    assert "cuda:1 peak" in perfkit("simulate", config, "plan.json").stdout


def test_another_optimizer_keeps_the_simulators_options():
    arguments = {
        "population_size": 3,
        "simulator_comp_penalty": 0.5,
        "allow_cpu": False,
        "device_memory_utilization": 1e-9,
    }
    config = nets.write_config(optimizer="ga", arguments=arguments)
    assert (
        "does not fit"
        in perfkit("place", config, "--optimizer", "hill_climber", "--output", "plan.json").stderr
    )
    assert 0 not in load_plan("plan.json").placement.values()
    (slow,) = simulated(config, nets.write("whole.json", WHOLE))
    (fast,) = simulated("net.json", "whole.json", "--device-graph", "devices.json")
    assert slow["makespan_ms"] == pytest.approx(2 * fast["makespan_ms"])
    assert slow["overflow_bytes"] == pytest.approx(fast["peak_bytes"][1] - 1)


def test_paths_resolve_from_the_working_folder_and_then_from_the_configs():
    paths = {"net_path": "nets/net.json", "device_graph_path": "devices.json"}
    config, whole = nets.write("project/configs/run.json", paths), nets.write("whole.json", WHOLE)
    nets.write("project/nets/net.json", nets.BRANCHY)
    nets.write("project/configs/devices.json", nets.device_graph(3))
    assert len(simulated(config, whole)[0]["peak_bytes"]) == 3
    nets.write("devices.json", nets.device_graph(2))
    assert len(simulated(config, whole)[0]["peak_bytes"]) == 2


def test_real_steps_rescore_the_search_and_time_its_result():
    function = {
        "model_type": "resnet",
        "batches": 1,
        "drop_batches": 0,
        "device_map": {"0": "cpu", "1": "cpu", "2": "cpu"},
    }
    arguments = {
        "steps": 20,
        "batch_size": 2,
        "benchmarking_steps": 2,
        "benchmarking_n_keep": 2,
        "archive_log_period": 100,
    }
    config = nets.write_config(
        optimizer="map_elites",
        arguments={**arguments, "benchmarking_function": function},
        benchmark_solution=True,
    )
    assert "ms a step" in perfkit("place", config, "--log-dir", "logs").stdout
    simulation, rescored = (
        Path(f"logs/archive_logs/{name}.csv").read_text().splitlines()[1:]
        for name in ("1_simulation_finished", "2_reevaluated")
    )
    assert {row.split("; ")[2] for row in rescored} == {row.split("; ")[2] for row in simulation[:2]}
    assert not set(rescored) & set(simulation)


@pytest.mark.slow
def test_a_real_model_is_planned_for_hardware_that_is_not_here():
    nets.write("devices.json", nets.device_graph(memory=0.005))
    perfkit(
        "place",
        f"{__name__}:real_model",
        "--device-graph",
        "devices.json",
        "--optimizer",
        "hill_climber",
        "--log-dir",
        "logs",
    )
    paths = {"net_path": "logs/graph.json", "device_graph_path": "devices.json"}
    config = nets.write("config.json", {**paths, "optimizer_args": {"allow_cpu": False, "steps": 2000}})
    with pytest.raises(
        BudgetError, match=r"MiB over\. cuda:\d would need .* plan with --budget 0\."
    ) as error:
        perfkit("place", config, "--output", "plan.json")
    assert not os.path.exists("plan.json")

    budget = "--budget", error.value.least_share
    perfkit("place", config, "--output", "plan.json", *budget)
    plan = load_plan("plan.json")
    assert (plan.input_shapes, plan.devices) == ([[1024, 8], [1024]], ["cpu", "cuda:0", "cuda:1"])
    assert (
        simulated(config, "plan.json", *budget)[0]["overflow_bytes"]
        == 0
        < simulated(config, "plan.json")[0]["overflow_bytes"]
    )
    fit(real_model()[0], PlacementStrategy("plan.json", devices=["cpu"] * 3), loader(1))


def test_the_sample_device_graph_opens():
    hardware = DeviceGraph.load(SAMPLES / "device-graph-v1.json")
    assert hardware.names() == ["cuda:0", "cuda:1"] and hardware.comm_channels[0].latency_ms == 0.01


def changed(data, path, value):
    data = inner = copy.deepcopy(data)
    *parents, last = path
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return data


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (("stem", "parents"), ["pool"], "cycle: stem <- pool <- sum <- mix/join <- mix/left <- stem"),
        (("pool", "parents"), ["summ"], "'pool': unknown parent 'summ'. The nearest are 'sum'"),
        (("pool", "type"), "Pool", "'pool': unknown layer type 'Pool'"),
        (("pool", "devcie"), 1, "'pool': unknown field 'devcie'. Write 'device'"),
        (("pool", "ksize"), None, "'pool': a Pooling needs 'ksize'"),
        (("pool", "strides"), [1, 0, 1, 1], r"'pool': strides.1: .* \(found 0\)"),
        (("stem", "filter"), [3, 3, 3, -8], r"'stem': filter: \[3, 3, 3, -8\] has a negative"),
        (("stem", "filter"), [3, 3, 4, 9], "'stem': its filter takes 4 channels, and its parent gives 3"),
        (("stem", "filter"), [3, 3, 3, 8], "'sum': its parents' shapes differ"),
        (("stem", "filter"), [3, 3, 3, 10**15], "'stem': it has more than the limit"),
        (("data", "tensor"), [1, -16, 16, 3], r"'data': tensor.1: .* \(found -16\)"),
        (("mix", "endpoint"), None, "its parent 'mix' is a block with no"),
    ],
)
def test_a_bad_net_is_named(field, value, message):
    with pytest.raises(PerfkitError, match=f"^net.json: .*{message}"):
        perfkit("place", nets.write_config(changed(nets.BRANCHY, ("layers", *field), value)))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (("devices", 1, "memory"), -2, r"devices.json: devices.1.memory: .* \(found -2\)"),
        (("devices", 1, "neighbours", 0, "device"), 9, "link from device 1 to device 9 leads nowhere"),
        (("devices", 1, "neighbours", 0, "comm_channel"), 9, "uses comm_channel 9"),
        (("devices", 1, "neighbours"), [], "cut.json: the link from device 1 to device 2 is missing"),
    ],
)
def test_a_bad_device_graph_is_named(field, value, message):
    config = nets.write_config(devices=changed(nets.device_graph(), field, value))
    with pytest.raises(PerfkitError, match=message):
        perfkit("simulate", config, nets.write("cut.json", WHOLE | {"softmax": 2}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": "tabu"}, "config.json: unknown optimizer 'tabu'"),
        ({"net_path": "gone.json"}, "net_path: 'gone.json' is not in the working folder"),
        ({"logdir": "logs"}, "unknown option 'logdir'. The nearest are 'log_dir'"),
        ({"arguments": {"batchs": 2}}, "unknown option 'batchs'. The nearest are 'batches'"),
        ({"arguments": {"batches": -1}}, r"optimizer_args: batches: .* \(found -1\)"),
        ({"arguments": {"batches": 10**9}}, "more than the simulator holds"),
        (
            {"benchmark_solution": True, "arguments": {"benchmarking_function": {"device_map": ["cpu"]}}},
            "no entry for device 1",
        ),
    ],
)
def test_a_bad_config_is_named(fields, message):
    with pytest.raises(PerfkitError, match=message):
        perfkit("place", nets.write_config(**fields))


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (WHOLE | {"stme": 1}, "no layer 'stme'. The nearest are 'stem'"),
        (WHOLE | {"stem": 3}, "'stem' is on device 3"),
        (WHOLE | {"stem": -1}, "stem.*found -1"),
        ({"data": 0}, "'stem' has no device"),
    ],
)
def test_a_bad_placement_is_named(placement, message):
    with pytest.raises(PerfkitError, match=f"^bad.json: .*{message}"):
        perfkit("simulate", nets.write_config(), nets.write("bad.json", placement))
