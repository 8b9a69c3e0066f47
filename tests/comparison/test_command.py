import csv
import math
import os
import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("mlflow")

from mlflow import MlflowClient

from perfkit.cli import main
from tests.report.support import NASTY, add_run, checkpoint_plan, placement_plan, summary
from tests.support.tracking import ready_store


def losses(last):
    return [(step, last + 0.01 * (step % 2)) for step in range(41)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = ready_store(tmp_path_factory.mktemp("store"))
    client, usual, ids = store.client(), {"hardware": "A", "batch_size": 32}, {}

    def add(experiment, name, *arguments, **options):
        ids[experiment, name] = add_run(client, experiment, name, *arguments, **options)

    add(
        "one",
        "plain",
        summary(100, 400, noise=0.03) | {"val_acc": 0.8},
        usual,
        series={"train_loss": losses(0.25)},
    )
    add(
        "one",
        "half",
        summary(125, 200, noise=0.03, forward_ms=30) | {"val_acc": 0.6},
        usual | {"budget": 0.5},
        series={"train_loss": losses(0.5)},
        files={"plans/checkpoint.json": checkpoint_plan().to_json()},
    )
    add("one", "worse", summary(130, 410), usual, series={"train_loss": [*losses(1), (41, math.nan)]})
    add("it's", "half", summary(50, 100), usual | {"hardware": "B"})
    add("it's", NASTY, summary(60, 90), {"note": NASTY, "hardware": NASTY})
    add("gate", "at-the-limit", summary(105, 420), usual)
    add("gate", "noisy", summary(110, noise=0.2), usual)
    add("gate", "counted", summary(110, noise=0.2) | {"summary/steady_batches": 20}, usual)
    add("gate", "brief", {"summary/step_ms": 300, "summary/steady_batches": 2}, usual)
    add("gate", "big-batch", summary(300, batch=128), usual | {"batch_size": 128})
    add("gate", "small-batch", summary(50, batch=8), usual | {"batch_size": 8})
    add("gate", "unprofiled", {"train_loss": 1}, usual)
    times = [(step, 900 if step < 5 else 200 + step % 3) for step in range(50)]
    series = {"time/step_ms": times, "memory/peak_mib": [(0, 999), (5, 600), (25, 500)]}
    add("gate", "killed", {}, usual, series=series, status="KILLED")
    for name, text in {
        "early": placement_plan(2).to_json(),
        "late": placement_plan(4).to_json(),
        "torn": "{",
    }.items():
        add("plans", name, summary(100), usual, files={"plans/placement.json": text})
    client.set_tag(ids["plans", "late"], "perfkit.changed.batch_size", "16")
    return store, ids


@pytest.fixture
def compare(store, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store[0].uri)
        monkeypatch.setattr(sys, "argv", ["perfkit", "compare", *arguments])
        before = dict(os.environ)
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert {name for name in os.environ if name.startswith("MLFLOW")} <= set(before)
        return ended.value.code, " ".join((output.out + output.err).split())

    return run


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_an_experiment_as_ratios_to_its_first_run(compare):
    status, output = compare("--experiment", "one", "--metric", "val_acc", "--csv", "out.csv")
    assert status == 0 and "Warning" not in output and "a sample" not in output
    assert "half 125.0 200.0 higher yes 0.5 1.25× (1.20–1.30) 0.50× 1.98×" in output
    assert "half 30.0 95.0 1.00× (0.96–1.04) 1.36×" in output
    assert "half 256.0 0.5 0.6 0.80× (0.77–0.83) 2.00× (1.91–2.10) 0.75×" in output
    assert "1.25× the time (the largest change is in backward, +25.0 ms) and 0.50× the peak memory" in output
    assert "On the memory-time frontier, fastest first: plain, half. The loss is worse in half." in output
    assert "half budget: unset → 0.5 checkpoint plan: none → recomputes" in output
    plain, half, worse = rows_of("out.csv")
    assert (plain["step_ms_ratio"], half["step_ms_ratio"], half["peak_mib_ratio"]) == ("1.0", "1.25", "0.5")
    assert float(half["step_ms_ratio_low"]) == pytest.approx(1.198, abs=0.001)
    assert float(half["metric:val_acc_ratio"]) == pytest.approx(0.75)
    assert [row["on_frontier"] for row in (plain, half, worse)] == ["yes", "yes", "no"]
    assert (worse["last_loss"], worse["last_loss_ratio"], worse["metric:val_acc"]) == ("nan", "", "")


def test_runs_by_name_and_id_against_a_baseline_on_other_hardware(compare, store):
    baseline, other = store[1]["one", "half"][:8], store[1]["it's", "half"]
    status, output = compare(" plain ", other.upper(), "--baseline", baseline)
    assert status == 0 and f"Against half ({baseline})" in output
    assert re.search(r"plain 100.0 400.0 [^×]* 0.80× \S+ 2.00×", output)
    assert "Warning: These runs ran on different hardware" in output and f"({other[:8]}) on B" in output


def test_different_batch_sizes_are_compared_by_time_per_sample(compare):
    _, output = compare("plain", "big-batch", "--csv", "out.csv")
    assert "big-batch takes 0.75× the time a sample" in output and "different batch sizes" in output
    plain, big = rows_of("out.csv")
    assert float(big["step_ms_per_sample"]) == pytest.approx(300 / 128)
    assert (plain["on_frontier"], big["on_frontier"]) == ("no", "yes")


def test_a_run_without_a_summary_is_judged_by_its_last_steps(compare):
    _, output = compare("plain", "killed", "unprofiled")
    assert (
        re.search(r"killed 201.0 600.0 [^×]* 2.01× \S+ 1.50×", output) and "killed: marked KILLED" in output
    )
    assert "killed: no summary yet" in output and "unprofiled: no step times" in output


def test_plans_and_changed_parameters(compare):
    status, output = compare("--experiment", "plans")
    assert status == 0 and "late batch_size: 32 → 16" in output
    assert "differs in 2 of 6 layers (blocks.2: cuda:1 → cuda:0, blocks.3: cuda:1 → cuda:0)" in output
    assert "torn: not compared: plans/placement.json: not valid JSON" in output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("worse --fail-if-slower 5%", 1, "Gate failed: worse takes 1.30× (1.26–1.34) the step time of plain"),
        ("worse --fail-if-slower 150%", 0, "Gate passed"),
        ("worse --fail-if-larger 5%", 0, "Gate passed"),
        ("worse --fail-if-larger 0%", 1, "2.5% more, against a limit of 0%"),
        ("at-the-limit --fail-if-slower 5% --fail-if-larger 0.05", 0, "Gate passed"),
        ("at-the-limit --fail-if-slower 4.9%", 1, "Gate failed"),
        ("noisy --fail-if-slower 5%", 3, "within noise. About 9 times as many steps"),
        ("counted --fail-if-slower 5%", 3, "About 148 more steps in each run would tell."),
        ("noisy worse --fail-if-slower 5%", 1, "Gate undecided: noisy"),
        ("noisy --fail-if-slower 15%", 0, "Gate passed"),
        ("--baseline brief --fail-if-slower 5%", 3, "brief has too few steady steps (2)"),
        ("killed --fail-if-larger 60%", 3, "its peak may be higher"),
        ("killed --fail-if-larger 5%", 1, "Gate failed"),
        ("big-batch --fail-if-slower 5%", 0, "Gate passed"),
        ("small-batch --fail-if-slower 5%", 1, "2.00× (1.94–2.07) the time per sample"),
        ("worse --baseline worse --fail-if-slower 5%", 0, "Gate passed"),
        ("unprofiled --fail-if-slower 5%", 2, "cannot judge the step time of 'unprofiled'"),
        ("--baseline unprofiled --fail-if-larger 5%", 2, "cannot judge the peak memory of 'unprofiled'"),
        ("plain --fail-if-slower 5%", 2, "only the run 'plain'"),
    ],
)
def test_the_gate(compare, arguments, status, message):
    found, output = compare("plain", *arguments.split(), "--csv", "out.csv")
    assert found == status and message in output and Path("out.csv").exists() == (status != 2)
    assert ("Gate passed" in output) == (status == 0)


def test_names_stay_text(compare):
    status, output = compare("half", NASTY, "--experiment", "it's", "--csv", "out.csv", "--html", "out.html")
    assert status == 0 and "[bold]$x$\\x1b[2J" in output and "\x1b" not in output
    assert rows_of("out.csv")[1]["run"] == "'" + NASTY
    page = Path("out.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page


def test_an_old_file_store_can_be_read(compare, monkeypatch):
    uri = Path("old").absolute().as_uri()
    with monkeypatch.context() as allowed:
        allowed.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        for name, ms in (("before", 100), ("after", 80)):
            add_run(MlflowClient(uri), "old", name, summary(ms), series={"loss": losses(ms)})
    status, output = compare("before", "after", "--tracking-uri", "old")
    assert status == 0 and "after 80.0 400.0 lower yes 0.80×" in output
    assert "80 1.25× (1.23–1.27) 0.80× (0.80–0.80)" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--experiment NAME"),
        (["--parent", "plain"], "has no child runs"),
        (["--filter", "acc is high"], "MLflow refuses the filter 'acc is high'"),
        (["--filter", "metrics.val_acc > 2"], "has no run that passes the filter"),
        (["worse", "--filter", "metrics.val_acc > 0"], "has no run 'worse'"),
        (["plain", "--sort", "stepms"], "to sort by. The nearest: 'step_ms'"),
        (["plian"], "The nearest: 'plain'"),
        (["x' OR run_name != '"], "has no run"),
        (["--experiment", "once"], "The nearest: 'one'"),
        (["--experiment", "Default"], "has no runs"),
        (["plain", "--metric", "val_ac"], "The nearest: 'val_acc'"),
        (["plain", "worse", "--fail-if-slower", "5"], "'5' is ambiguous"),
        (["plain", "worse", "--fail-if-larger", "-5%"], "'-5%' is not a limit"),
        (["plain", "worse", "--fail-if-larger", ""], "'' is not a limit"),
        (["plain", "--csv", "a", "--html", "b/../a"], "both name"),
        (["plain", "--csv", "."], "cannot be written"),
        (["plain", "--tracking-uri", "sqlite:///absent.db"], "There is no MLflow store"),
    ],
)
def test_bad_input_is_one_message_and_makes_nothing(compare, arguments, message):
    status, output = compare(*arguments)
    assert status == 2 and message in output and not list(Path().iterdir())
