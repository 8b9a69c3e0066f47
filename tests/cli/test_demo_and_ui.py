import json
import re
import socket
import subprocess
from pathlib import Path

import pytest

from perfkit import load_plan
from tests.support.tracking import answers, free_port, python, ready_store, runs_in, serving

pytestmark = pytest.mark.slow


def perfkit(*arguments):
    process = python("-m", "perfkit", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return process.communicate()[0], process.returncode


def test_the_demo_meets_its_budgets_and_the_ui_serves_its_runs():
    client = ready_store().client()
    output, status = perfkit("demo", "--steps", 12)
    assert status == 0, output
    assert all(text in output for text in ("12/12", "peak MiB", "last loss", "bit-identical", "perfkit ui"))
    runs = {run.info.run_name: run for run in runs_in(client, "perfkit-demo")}
    plain = runs["plain"].data.metrics
    losses = [point.value for point in client.get_metric_history(runs["plain"].info.run_id, "train_loss")]
    assert len(losses) == 12 and plain["train_loss"] < losses[0]
    for budget in (0.6, 0.4):
        metrics = runs[f"budget-{budget}"].data.metrics
        assert metrics["summary/activation_mib"] <= budget * plain["summary/activation_mib"] * 1.01
        assert metrics["train_loss"] == plain["train_loss"]
    tuned = runs["tuned-pipeline"]
    trials = client.get_metric_history(tuned.info.run_id, "tuner/measured_ms")
    assert (
        tuned.data.params["world_size"] == "2"
        and len(trials) > 1
        and "tuner/predicted_ms" in tuned.data.metrics
    )
    assert [file.path for file in client.list_artifacts(tuned.info.run_id, "tuner")] == ["tuner/trials.csv"]
    (split,) = load_plan(f"runs:/{tuned.info.run_id}/plans/placement.json").split
    assert f"kept the cut before {split}" in output

    port, newest = free_port(), runs["budget-0.4"].info
    with (
        Path("ui.log").open("w") as log,
        serving(port, "-m", "perfkit", "ui", "--port", port, stdout=log, stderr=log),
    ):
        assert b"<title>MLflow" in answers(port, "/")
        plan = answers(port, f"/get-artifact?run_uuid={newest.run_id}&path=plans/checkpoint.json")
        assert json.loads(plan)["version"] == 1
    assert f"127.0.0.1:{port}/#/experiments/{newest.experiment_id}" in Path("ui.log").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["mlruns", "ui.log"]


def test_the_ui_refuses_a_missing_store_and_a_taken_port():
    output, status = perfkit("ui")
    assert status == 2 and "There is no MLflow store" in output and not list(Path().iterdir())
    ready_store()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output, status = perfkit("ui", "--port", taken.getsockname()[1])
    assert status == 2 and re.search("cannot be used .* --port", output)
