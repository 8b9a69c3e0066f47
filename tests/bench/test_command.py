import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from perfkit.bench import command
from perfkit.bench.report import BenchmarkReport
from perfkit.bench.runs import EXPERIMENT, log_sweep
from perfkit.bench.sweep import Sweep
from perfkit.bench.worker_pool import WorkerPool
from perfkit.formats.bench_results import SweepResults
from tests.bench.support import HERE, NASTY, QUICK
from tests.support.tracking import REPOSITORY, ready_store, runs_in, wait_until

SAMPLE = REPOSITORY / "tests" / "samples" / "bench-results-v1.json"


@pytest.fixture(autouse=True)
def _config(_work_in_an_empty_folder):
    layers = {"small": {"layer": "linear", "in_features": 3, "out_features": 3}}
    fields = {"layers": layers, "batch_sizes": [2, 4], "variants": {NASTY: f"{HERE}:logged"}, "threads": 1}
    Path("c.json").write_text(json.dumps(fields | QUICK))


@pytest.fixture
def in_process(monkeypatch):
    """Without workers and writers, which take seconds to start."""
    monkeypatch.setattr(Sweep, "workers", lambda sweep: WorkerPool())
    monkeypatch.setattr(command, "log_sweep", lambda report, store: None)


def batches_run():
    sizes = set(Path("batches").read_text().split())
    Path("batches").unlink()
    return sizes


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_is_logged(bench, warm_start):
    warm_start("torch")
    store = ready_store()
    Path("stall").touch()
    command = [sys.executable, "-m", "perfkit", "bench", "c.json"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(REPOSITORY)}) as first:
        try:
            wait_until(
                lambda: first.poll() is not None or (Path("worker").exists() and Path("worker").read_text())
            )
            worker = psutil.Process(int(Path("worker").read_text()))
        finally:
            first.send_signal(signal.SIGKILL)
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 20)
    (saved,) = Path().glob("perfkit-bench-*.json")
    before = SweepResults.load(saved)
    assert batches_run() == {"2", "4"} and len(before.cases) == 2 and not before.finished

    Path("stall").unlink()
    status, said = bench("c.json", "--csv", "out.csv", "--svg", "out.svg")
    after = SweepResults.load(saved)
    assert status == 0 and "2 cases are done" in said and batches_run() == {"4"}
    assert after.finished and after.cases[:2] == before.cases and "<svg" in Path("out.svg").read_text()
    with Path("out.csv").open(newline="") as file:
        assert [row["batch_size"] for row in csv.DictReader(file)] == ["2", "2", "4", "4"]

    log_sweep(BenchmarkReport(after), store)  # As after an interruption amid the logging.
    client = store.client()
    runs = runs_in(client, EXPERIMENT)
    assert sorted(run.info.run_name for run in runs) == [NASTY, "control"]
    (run,) = (run for run in runs if run.info.run_name == NASTY)
    points = client.get_metric_history(run.info.run_id, "time/small/wall_ms")
    assert sorted((point.step, point.value) for point in points) == [
        (case.batch_size, case.result.wall.median_ms) for case in after.cases[1::2]
    ]
    assert run.info.status == "FINISHED" and run.data.params["variant"] == f"{HERE}:logged"
    assert SweepResults.load(client.download_artifacts(run.info.run_id, "bench/results.json", ".")) == after


def test_ctrl_c_keeps_what_is_done_and_only_the_same_sweep_goes_on(bench, in_process, monkeypatch):
    measure = Sweep.measure

    def interrupted(sweep, pool, layer, batch_size):
        if batch_size == 4:
            raise KeyboardInterrupt
        return measure(sweep, pool, layer, batch_size)

    monkeypatch.setattr(Sweep, "measure", interrupted)
    status, said = bench("c.json", "--output", "r.json")
    assert status == 130 and "r.json" in said and batches_run() == {"2"}
    monkeypatch.setattr(Sweep, "measure", measure)
    assert "unfinished" in bench("r.json")[1]
    content = Path("r.json").read_text()
    status, said = bench("c.json", "--output", "r.json", "--seed", 1)
    assert status == 2 and "differs in seed" in said and Path("r.json").read_text() == content
    Path("r.json").write_text(content.replace('"torch": "', '"torch": "older'))
    assert "differs in torch" in bench("c.json", "--output", "r.json")[1]
    assert bench("c.json", "--output", "r.json", "--restart")[0] == 0 and batches_run() == {"2", "4"}


def test_a_finished_sweep_is_measured_anew(bench, in_process):
    for _ in range(2):
        assert bench("c.json")[0] == 0 and batches_run() == {"2", "4"}


def test_a_report_that_cannot_be_written_costs_no_measuring(bench, in_process):
    assert bench("c.json", "--csv", "c.json/out.csv")[0] == 2 and batches_run()
    assert bench("c.json", "--csv", "out.csv")[0] == 0 and not Path("batches").exists()


def test_options_pick_from_the_config_and_add_to_it(bench, in_process):
    picks = "--layer", "Small", "--layer", "layernorm", "--variant", "bf16", "--batch-size", 1
    assert bench("c.json", *picks, "--runs", 2, "--forward-only", "--output", "r.json")[0] == 0
    cases = SweepResults.load("r.json").cases
    assert [(case.layer, case.variant) for case in cases[1::2]] == [("small", "bf16"), ("layernorm", "bf16")]
    result = cases[0].result
    assert (result.input_shapes, result.runs, result.backward) == ([[[1, 3]]], 2, None)


def test_saved_results_are_reported_again(bench):
    status, said = bench(SAMPLE, "--csv", "out.csv")
    assert status == 0 and "2.00×" in said and "out of memory" in Path("out.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "cannot be read"),
        (["list.json"], "not an object"),
        (["c.json", "--csv", "./c.json"], "CONFIG and --csv both name"),
        (["c.json", "--svg", "."], "is a folder"),
        (["c.json", "--output", "list.json", "--restart"], "left as it is"),
        (["c.json", "--layer", "lstn"], "'lstm'"),
        (["c.json", "--tracking-uri", "nowhere:runs"], "nowhere"),
        (["done.json", "--runs", "3"], "holds results"),
    ],
)
def test_bad_input_changes_nothing(bench, arguments, message):
    Path("list.json").write_text("[]")
    shutil.copy(SAMPLE, "done.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, said = bench(*arguments)
    assert status == 2 and message in said and len(said.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
