"""Real servers with logins, as a user who is no admin."""

import math
import os
import time
import warnings
from pathlib import Path

import pytest

from perfkit import PerfkitError, load_plan, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking import retries
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import METRICS, PARAMS, now_ms
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import diagnose
from tests.support.profiling import fit
from tests.support.servers import MEMBER
from tests.support.tracking import (
    REPOSITORY,
    deliver,
    only_run,
    perfkit,
    runs_in,
    spooled,
    spools,
    steps_of,
    wait_until,
)

mlflow = pytest.importorskip("mlflow")
requests = pytest.importorskip("requests")
pytestmark = pytest.mark.slow
PLAN = REPOSITORY / "tests/samples/placement-plan-v1.json"
WRONG = "made-up-wrong-password"


@pytest.fixture
def server(login_servers, log_in):
    log_in()
    return login_servers()


@pytest.fixture
def client(server):
    with Store(server.uri).in_use():
        yield mlflow.MlflowClient(server.uri)


@pytest.fixture
def said():
    """Gives perfkit's warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if warning.category is PerfkitWarning]


@pytest.mark.parametrize("release", ["installed", "2.22"])
def test_logging_sync_compare_and_plans(login_servers, log_in, release, monkeypatch, said):
    server = login_servers(release)
    version = requests.get(f"{server.uri}/version", auth=MEMBER, timeout=60).text
    assert version.startswith(release.replace("installed", mlflow.__version__))
    log_in()
    logger = mlflow_logger("team", run_name="live", tracking_uri=server.uri, tags={"a:b": 1})
    logger.run.log_artifact("plans/placement.json", PLAN.read_bytes())
    logger.log_metrics({"memory/cuda:0/peak_mib": 3})
    fit(logger=logger, log_every_n_steps=1)
    assert not said() and not spools()
    client = logger.experiment
    run = only_run(client, "team")
    assert run.info.status == "FINISHED" and steps_of(client, run, "train_loss") == list(range(10))
    assert (run.data.metrics["memory/cuda:0/peak_mib"], run.data.tags["a:b"]) == (3, "1")
    client.log_text(logger.run_id, "by hand", "note.txt")

    losses = ([METRICS, step, {"train_loss": 7 + step % 2}] for step in range(30))
    records = [PARAMS, {"budget": "0.5"}], [METRICS, 0, {"diverged": math.nan}], *losses
    late = spooled(server.uri, "team", *records, run_name="late")
    deliver(late)
    (late.folder / "delivered").unlink()  # The answer was lost, so all is sent again.
    late.append([METRICS, now_ms(), 30, {"train_loss": 8}])
    assert perfkit("sync") == (f"Sent run 'late' of 'team' to {server.uri}.", 0)
    (late,) = (run for run in runs_in(client, "team") if run.info.run_name == "late")
    assert steps_of(client, late, "train_loss") == list(range(31)) and steps_of(client, late, "diverged") == [
        0
    ]

    options = ["--experiment", "team", "--tracking-uri", server.uri, "--csv", "out.csv"]
    output, status = perfkit("compare", logger.run_id, "late", *options)
    assert status == 0 and "budget: unset → 0.5" in output and "placement plan" in output
    assert "cannot be read" not in output and ",8.0," in Path("out.csv").read_text()
    output, status = perfkit("compare", "0" * 32, *options)
    assert status == 2 and "has no run" in output

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    assert load_plan(f"runs:/{logger.run_id}/plans/placement.json") == load_plan(PLAN)
    with pytest.raises(PerfkitError, match="no such run"):
        load_plan(f"runs:/{'0' * 32}/plans/placement.json")


def test_a_checkpoint_continues_a_run_that_another_logger_created(server, client):
    earlier = client.create_run(client.create_experiment("continued")).info.run_id
    deliver(spooled(server.uri, "continued", [METRICS, 0, {"x": 1}], run_key=earlier))
    assert only_run(client, "continued").data.metrics == {"x": 1}


def test_a_wrong_password_is_named_once_and_sync_takes_the_right_one(gateway, client, said):
    wrong = gateway.uri.replace("//", f"//{MEMBER[0]}:{WRONG}@")
    logger = mlflow_logger("wrong password", tracking_uri=wrong)
    logger.log_hyperparams({"tracking_uri": wrong})
    with pytest.raises(PerfkitError, match="The login was refused") as refused:
        _ = logger.run_id
    fit(logger=logger, log_every_n_steps=1)
    (warning,) = said()
    assert "The login was refused" in warning and "is back" not in warning
    assert len(gateway.calls) <= 5  # More could lock the account.
    output, status = perfkit("compare", "x", "--tracking-uri", wrong)
    assert status == 2 and "The login was refused" in output
    assert WRONG not in f"{warning} {refused.value} {output}"

    assert perfkit("sync", "--tracking-uri", gateway.uri)[1] == 0
    run = only_run(client, "wrong password")
    assert steps_of(client, run, "train_loss") == list(range(10)) and WRONG not in str(run.data.params)


def test_a_forbidden_experiment_is_named_and_its_runs_arrive_once_allowed_or_elsewhere(server, client):
    theirs = server.as_admin("experiments/create", name="theirs")["experiment_id"]
    first = spooled(server.uri, "theirs", [METRICS, 0, {"x": 1}])
    with pytest.raises(PerfkitError, match="may not log to the experiment 'theirs'"):
        deliver(first)
    output, status = perfkit("sync", "--experiment", "mine")
    assert status == 0 and "of 'mine'" in output and only_run(client, "mine").data.metrics == {"x": 1}

    assert not runs_in(client, "theirs")
    server.let_member_edit(theirs)
    deliver(spooled(server.uri, "theirs", [METRICS, 0, {"x": 2}]))
    assert only_run(client, "theirs").data.metrics == {"x": 2}


def test_a_run_that_is_not_there_is_no_outage(server):
    with pytest.raises(PerfkitError, match=r"has no run f{32} that this user may read.*Check the id"):
        deliver(spooled(server.uri, "", run_key="f" * 32, must_exist=True))


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(400, "invalid"), (401, "login"), (403, "permission"), (429, ""), (502, ""), (503, "")],
)
def test_only_what_will_not_pass_is_permanent(gateway, monkeypatch, status, remedy):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    gateway.fault = lambda path: status
    with pytest.raises(mlflow.MlflowException) as caught:
        mlflow.MlflowClient(gateway.uri).search_experiments()
    found = diagnose(caught.value).remedy
    assert remedy in found and bool(found) == bool(remedy)


def test_the_writer_backs_off_and_then_waits_out_a_slow_upload(gateway, client, monkeypatch, said):
    """The server keeps silent for longer than any other request may take, as when it copies on to S3."""

    def busy_and_then_slow(path):
        if len(tries) < 3:
            tries.append(time.monotonic())
            return 429
        if path.endswith("large.ckpt"):
            uploads.append(path)
            time.sleep(retries.GIVE_UP_S + 2)

    tries, uploads, gateway.fault = [], [], busy_and_then_slow
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "8")
    run = TrackedRun("slow upload", store=Store(gateway.uri))
    run.begin()
    run._supervisor.writer.hurry()
    wait_until(lambda: len(tries) == 3)
    assert tries[2] - tries[1] > 1.5 * retries.FIRST_RETRY_S
    run.log_artifact("large.ckpt", b"x" * 2**20)
    run.close("FINISHED")
    assert len(uploads) == 1 and not spools() and not any("does not answer" in text for text in said())
    (file,) = client.list_artifacts(only_run(client, "slow upload").info.run_id)
    assert (file.path, file.file_size) == ("large.ckpt", 2**20)


def test_a_refused_artifact_holds_up_nothing_else_and_is_kept(gateway, client, said):
    def too_large(path):
        is_first_of_its_name = gateway.calls.count(path) == 1
        return (
            413 if path.endswith("large.ckpt") or (path.endswith("a.txt") and is_first_of_its_name) else None
        )

    gateway.fault = too_large
    run = TrackedRun("too large", store=Store(gateway.uri))
    for path, content in [("large.ckpt", "weights"), ("a.txt", "old"), ("a.txt", "new")]:
        run.log_artifact(path, content)
    run.log_metrics({"x": 1})
    run.close("FINISHED")
    (warning,) = said()
    assert "large.ckpt: 413" in warning and "too large for the server" in warning
    stored = only_run(client, "too large").info
    assert stored.status == "FINISHED" and [it.path for it in client.list_artifacts(stored.run_id)] == [
        "a.txt"
    ]

    gateway.fault = lambda path: None
    deliver(*spools())
    folder = Path(client.download_artifacts(stored.run_id, "", os.getcwd()))
    assert [(folder / name).read_text() for name in ("large.ckpt", "a.txt")] == ["weights", "new"]
