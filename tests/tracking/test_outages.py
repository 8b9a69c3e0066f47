"""A real `mlflow server`, behind a gateway that fails in the ways servers do."""

import contextlib
import os
import subprocess
import threading
import time
import warnings
from unittest import mock

import pytest
import pytorch_lightning as pl

from perfkit import PerfkitError, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import Spool
from perfkit.tracking.store import Store
from tests.support import tracking as support
from tests.support.profiling import fit, loader, same_weights
from tests.support.tracking import only_run, spools, steps_of, wait_until

mlflow = pytest.importorskip("mlflow")
pytestmark = pytest.mark.slow
GIVE_UP_S = 10


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.store = folder, support.free_port(), support.ready_store(folder)
        self.uri, self._running = f"http://127.0.0.1:{self.port}", contextlib.ExitStack()

    def start(self):
        arguments = ["--backend-store-uri", self.store.uri, "--port", self.port, "--workers", 1]
        options = {"cwd": self.folder, "stderr": subprocess.DEVNULL}
        with mock.patch.dict(os.environ, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
            serving = support.serving(self.port, "-m", "mlflow", "server", *arguments, **options)
            self._running.enter_context(serving)

    def kill(self):
        self._running.close()
        wait_until(lambda: not support.answers(self.port))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def client(server):
    with Store(server.uri).in_use():
        yield mlflow.MlflowClient(server.uri)


def artifact_names(client, run):
    folders = (None, "model/checkpoints")  # The second is Lightning 2.4's.
    files = (file for folder in folders for file in client.list_artifacts(run.info.run_id, folder))
    return {file.path.rpartition("/")[2] for file in files}


def sync():
    process = support.python("-m", "perfkit", "sync", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return process.communicate()[0], process.returncode


def test_a_slow_server_gets_few_calls_and_every_point(gateway, client):
    gateway.fault = lambda path: time.sleep(0.05)
    logger = mlflow_logger("slow", tracking_uri=gateway.uri)
    logger.run.log_artifact("plans/a.json", "{}")
    fit(StepProfiler(), data=loader(800), logger=logger, log_every_n_steps=1)
    run = only_run(client, "slow")
    assert steps_of(client, run, "train_loss") == steps_of(client, run, "time/step_ms") == list(range(200))
    assert len(gateway.calls) < 40
    assert [file.path for file in client.list_artifacts(run.info.run_id, "plans")] == ["plans/a.json"]


def test_points_keep_coming_during_a_long_upload(gateway, client):
    uploading, may_end = threading.Event(), threading.Event()

    def fault(path):
        if path.endswith("large.bin"):
            uploading.set()
            may_end.wait()

    gateway.fault = fault
    with TrackedRun("upload", store=Store(gateway.uri)) as run:
        try:
            run.log_artifact("large.bin", b"weights")
            wait_until(uploading.is_set)
            run.log_metrics({"x": 1}, 1)
            began = time.monotonic()
            wait_until(lambda: "x" in only_run(client, "upload").data.metrics)
            assert time.monotonic() - began < 10
        finally:
            may_end.set()
    stored = only_run(client, "upload")
    assert steps_of(client, stored, "x") == [1] and artifact_names(client, stored) == {"large.bin"}


def test_with_no_room_on_any_disk_a_server_gets_everything_from_memory(server, client, monkeypatch):
    monkeypatch.setattr(Spool, "create", mock.Mock(side_effect=OSError("No space left on device")))
    monkeypatch.setattr("perfkit.tracking.supervisor._HOLD_S", 0)
    with (
        pytest.warns(PerfkitWarning, match="from memory"),
        TrackedRun("none", store=Store(server.uri)) as run,
    ):
        run.log_artifact("plans/a.json", "{}")
        for step in range(3):
            run.log_metrics({"x": step}, step)
        assert 0 in steps_of(client, only_run(client, "none"), "x")  # before the end
    stored = only_run(client, "none")
    assert stored.info.status == "FINISHED" and steps_of(client, stored, "x") == [0, 1, 2]
    assert [file.file_size for file in client.list_artifacts(stored.info.run_id, "plans")] == [2]


def test_lost_answers_repeat_neither_the_run_nor_a_point(gateway, client):
    def fault(path):
        nth = gateway.calls.count(path)
        lost = (path.endswith("runs/create") and nth == 1) or (path.endswith("log-batch") and nth in (2, 3))
        return "lose the answer" if lost else None

    class Lingers(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 5:
                wait_until(lambda: trainer.logger.log_metrics({}) or caught_ours())

    def caught_ours():
        return [warning for warning in caught if warning.category is PerfkitWarning]

    gateway.fault = fault
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logger = mlflow_logger("flaky", tracking_uri=gateway.uri)
        trainer = fit(StepProfiler(), Lingers(), logger=logger, log_every_n_steps=1)
    assert len(caught_ours()) == 1 and not spools()
    assert same_weights(trainer.lightning_module, fit().lightning_module)
    run = only_run(client, "flaky")
    assert steps_of(client, run, "train_loss") == steps_of(client, run, "time/step_ms") == list(range(10))
    assert run.info.status == "FINISHED"


def test_a_server_that_dies_and_comes_back_is_never_called_by_training_and_gets_each_point_once(
    server, client
):
    class Outage(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                assert logger.run_id
                server.kill()
            elif trainer.current_epoch == 2:
                try:
                    wait_until(
                        lambda: logger.log_metrics({"waiting": 1}) or logger.run._supervisor.writer.trouble
                    )
                finally:
                    server.start()

    logger = mlflow_logger("revived", tracking_uri=server.uri, log_model="all")
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 1}
    with pytest.warns(PerfkitWarning) as caught, mock.patch("requests.Session.request") as request:
        trainer = fit(StepProfiler(), Outage(), logger=logger, max_epochs=4, **options)
    assert sum(warning.category is PerfkitWarning for warning in caught) == 1
    assert not request.called and not spools()
    assert same_weights(trainer.lightning_module, fit(max_epochs=4).lightning_module)
    run = only_run(client, "revived")
    assert steps_of(client, run, "train_loss") == steps_of(client, run, "time/step_ms") == list(range(40))
    assert "epoch=1-step=20" in artifact_names(client, run)


def test_a_server_that_is_down_from_the_start_gets_it_all_through_sync(gateway, client):
    gateway.fault = lambda path: "refuse"
    logger = mlflow_logger("down", tracking_uri=gateway.uri, log_model=True)
    with pytest.warns(PerfkitWarning, match="perfkit sync") as caught:
        fit(StepProfiler(), logger=logger, enable_checkpointing=True, enable_progress_bar=True)
    assert sum(warning.category is PerfkitWarning for warning in caught) == 1
    assert len(spools()) == 1

    gateway.fault = lambda path: None
    assert sync() == (f"Sent run {logger.version!r} of 'down' to {gateway.uri}.\n", 0)
    assert sync() == ("Nothing is waiting to be sent.\n", 0)
    run = only_run(client, "down")
    assert run.info.status == "FINISHED" and steps_of(client, run, "time/step_ms") == list(range(10))
    assert artifact_names(client, run) >= {"epoch=0-step=10", "profile", "report.html"}


def test_a_server_that_stops_answering_is_given_up_on(gateway):
    run = TrackedRun("hung", store=Store(gateway.uri))
    run.ids()
    gateway.fault = lambda path: "hang"
    run.log_metrics({"x": 1})
    assert "still being written" in sync()[0]
    began = time.monotonic()
    with pytest.warns(PerfkitWarning, match="does not answer"):
        run.close("FINISHED")
    assert time.monotonic() - began < GIVE_UP_S + 5  # The rest is slack for a busy machine.

    gateway.fault = lambda path: "refuse"
    output, status = sync()
    assert status == 1 and "was not sent" in output and len(spools()) == 1
    with pytest.raises(PerfkitError, match="cannot be read"), Store(gateway.uri).reading() as client:
        client.search_experiments()
