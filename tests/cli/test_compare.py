import csv
import sys
from pathlib import Path

import pytest
from mlflow.entities import Metric, Param

from perfkit.cli import main
from tests.tracking.support import ready_store

NASTY = "=SUM(A1) <script>'\"[bold]\x1b[2J"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = ready_store(tmp_path_factory.mktemp("store"))
    client = store.client()
    experiments = {name: client.create_experiment(name, store.artifact_root) for name in ("one", "it's")}
    ids = []
    for start, (experiment, name, step_ms, peak, params) in enumerate(
        [
            ("one", "plain", 100, 400, {"hardware": "A"}),
            ("one", "half", 125, 200, {"hardware": "A", "budget": "0.5"}),
            ("it's", "half", 50, 100, {"hardware": "B"}),
            ("it's", NASTY, None, None, {"note": NASTY}),
        ]
    ):
        ids.append(client.create_run(experiments[experiment], start + 1, run_name=name).info.run_id)
        metrics = {"train_loss": 0.25}
        if step_ms:
            summary = {"step_ms": step_ms, "step_ms_low": step_ms * 0.97, "step_ms_high": step_ms * 1.03}
            metrics |= {f"summary/{key}": value for key, value in (summary | {"peak_mib": peak}).items()}
        points = [Metric(key, value, 0, 0) for key, value in metrics.items()]
        client.log_batch(ids[-1], points, [Param(*item) for item in params.items()])
        client.set_terminated(ids[-1])
    return store, ids


@pytest.fixture
def compare(store, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store[0].uri)
        monkeypatch.setattr(sys, "argv", ["perfkit", "compare", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        return ended.value.code, " ".join((output.out + output.err).split())

    return run


def test_an_experiment_as_ratios_to_its_first_run(compare):
    status, output = compare("--experiment", "one", "--csv", "out.csv")
    assert status == 0
    assert "half 200.0 0.50× - 125.0 1.25× - 0.25 (1.20–1.30)" in output
    assert "half budget 0.5 -" in output and "different hardware" not in output
    plain, half = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (plain["step_ms_ratio"], half["step_ms_ratio"], half["peak_mib_ratio"]) == ("1.0", "1.25", "0.5")
    assert float(half["step_ms_ratio_low"]) == pytest.approx(1.198, abs=0.001)


def test_runs_by_name_and_id_against_a_baseline(compare, store):
    status, output = compare("plain", store[1][2].upper(), "--baseline", store[1][1][:8])
    assert status == 0 and f"Against half ({store[1][1][:8]})" in output
    assert "plain 400.0 2.00× - 100.0 0.80×" in output and "different hardware" in output


def test_names_stay_text(compare):
    status, output = compare("half", NASTY, "--experiment", "it's", "--csv", "out.csv", "--html", "out.html")
    assert status == 0 and "[bold]\\x1b[2J has no summary" in output and "\x1b" not in output
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[2][0] == "'" + NASTY
    page = Path("out.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--experiment NAME"),
        (["half"], "2 runs named 'half'"),
        (["plian"], "The nearest: 'plain'"),
        (["--experiment", "once"], "The nearest: 'one'"),
        (["--experiment", "Default"], "has no runs"),
        (["plain", "--csv", "."], "cannot be written"),
        (["plain", "--tracking-uri", "sqlite:///absent.db"], "There is no MLflow store"),
    ],
)
def test_bad_input_is_one_message_and_makes_nothing(compare, arguments, message):
    status, output = compare(*arguments)
    assert status == 2 and message in output and not list(Path().iterdir())
