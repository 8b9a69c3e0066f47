"""The spool's format, and a store or a disk that gets in the way."""

import contextlib
import errno
import json
import os
import shutil
import signal
import sqlite3
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch

from perfkit import PerfkitError, mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import ROOT_NAME, Spool
from perfkit.tracking.store import Store
from perfkit.tracking.sync import deliver_leftovers
from perfkit.trainer.run_log import RunLog
from tests.support.profiling import Regression, make_trainer
from tests.support.tracking import (
    REPOSITORY,
    deliver,
    only_run,
    ready_store,
    runs_in,
    spooled,
    spools,
    steps_of,
    wait_until,
)

pytest.importorskip("mlflow")
slow = pytest.mark.slow


def sample_spool():
    """Its run was killed in the middle of a line, and its folder has moved since."""
    return Spool(
        shutil.copytree(REPOSITORY / "tests/samples/spool-v1", Path("mlruns", ROOT_NAME, "1").absolute())
    )


@slow
def test_the_sample_spool_arrives_once_however_often_it_is_sent(client):
    spool = sample_spool()
    for _ in range(2):
        assert deliver(spool) == []
        (spool.folder / "delivered").unlink()
    run = only_run(client, "sample")
    assert (run.info.run_name, run.info.status, run.info.end_time) == ("first", "KILLED", 1700000003000)
    assert steps_of(client, run, "loss") == [0, 1]
    assert steps_of(client, run, "system/cpu_utilization_percentage") == [2]
    assert run.data.params == {"budget": "0.5"} and run.data.tags["team"] == "vision"
    assert [file.path for file in client.list_artifacts(run.info.run_id, "notes")] == ["notes/a.txt"]


@slow
def test_a_damaged_line_or_a_refused_point_costs_only_itself(client):
    spool = sample_spool()
    with (spool.folder / "records.jsonl").open("a") as file:
        file.write('\n["metrics", -5, 2, {"loss": 1}]\n["metrics", 1700000005000, 3, {"loss": 1}]\n')
    damaged, refused = deliver(spool)
    assert "damaged line" in damaged and "refused 'loss'" in refused
    assert steps_of(client, only_run(client, "sample"), "loss") == [0, 1, 3]


@slow
def test_values_that_are_no_numbers_can_be_sent_twice(client):
    spool = sample_spool()
    with (spool.folder / "records.jsonl").open("a") as file:
        file.write('\n["metrics", 1700000005000, 3, {"nan": NaN, "large": Infinity, "small": -Infinity}]\n')
    for _ in range(2):
        deliver(spool)
        (spool.folder / "delivered").unlink()
    run = only_run(client, "sample")
    assert [steps_of(client, run, key) for key in ("nan", "large", "small")] == [[3]] * 3


@pytest.mark.slow
def test_sync_keeps_one_writer_for_many_runs_and_replaces_one_that_gave_up(client):
    uri, writers, failed = Store.chosen().uri, [], []
    for x in range(4):
        spooled(uri, "sweep", ["metrics", 0, {"x": x}], must_exist=x == 2)
        time.sleep(0.002)  # Spools are sent in the order of their milliseconds.
    others = set(psutil.Process().children())
    for outcome in deliver_leftovers(Store.chosen()):
        failed.append(outcome.failed)
        writers.append(set(psutil.Process().children()) - others)
    assert failed == [False, False, True, False] and len(spools()) == 1
    assert sorted(run.data.metrics["x"] for run in runs_in(client, "sweep")) == [0, 1, 3]
    assert [len(alive) for alive in writers] == [1, 1, 0, 1] and writers[0] == writers[1] != writers[3]
    assert set(psutil.Process().children()) <= others


def test_a_newer_spool_is_left_alone():
    header = sample_spool().folder / "header.json"
    header.write_text(header.read_text().replace('"version": 1', '"version": 2'))
    (outcome,) = deliver_leftovers(Store.chosen())
    assert outcome.failed and "Upgrade perfkit" in outcome.message and header.exists()


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_checkpoint_state_names_the_run(version):
    state = json.loads((REPOSITORY / f"tests/samples/run-state-v{version}.json").read_text())
    trainer = make_trainer(logger=mlflow_logger("sample"))
    trainer.strategy.connect(Regression())
    log, checkpoint = RunLog(trainer), {}
    trainer.state.fn, trainer._checkpoint_connector._loaded_checkpoint = "fit", state
    log.continue_checkpoints_run(trainer)
    log.on_save_checkpoint(trainer, None, checkpoint)
    torch.save(checkpoint, "state.ckpt")
    assert torch.load("state.ckpt", weights_only=True) == json.loads(
        (REPOSITORY / "tests/samples/run-state-v2.json").read_text()
    )

    state["perfkit_run"]["version"] = 3
    log.setup(trainer, None, "fit")
    with pytest.warns(PerfkitWarning, match="a newer perfkit"):
        log.continue_checkpoints_run(trainer)


@slow
def test_a_locked_database_a_full_disk_and_a_killed_writer_lose_nothing(client, monkeypatch):
    def write_half(file, content):
        monkeypatch.setattr(os, "write", refuse)
        return write(file, content[: len(content) // 2])

    def refuse(file, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write = os.write
    with TrackedRun("trials") as run:
        run.ids()
        with contextlib.closing(sqlite3.connect("mlruns/mlflow.db")) as database:
            database.execute("BEGIN EXCLUSIVE")
            run.log_metrics({"x": 0}, 0)
            time.sleep(4)
        writer = run._supervisor.writer
        writer._process.kill()
        wait_until(lambda: run.log_metrics({}) or run._supervisor.writer is not writer)
        monkeypatch.setattr(os, "write", write_half)
        with pytest.warns(PerfkitWarning, match="No space left"):
            run.log_metrics({"x": 1}, 1)
            run.log_metrics({"x": 2}, 2)
        monkeypatch.setattr(os, "write", write)
    assert steps_of(client, only_run(client, "trials"), "x") == [0, 1, 2]


@slow
def test_a_store_that_stays_locked_is_waited_for_once_and_a_later_stage_sends_it_all(client):
    run = TrackedRun("stages")
    with (
        contextlib.closing(sqlite3.connect("mlruns/mlflow.db")) as database,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        database.execute("BEGIN EXCLUSIVE")
        run.log_metrics({"x": 0}, 0)
        run.close("FINISHED")
        run.log_metrics({"x": 1}, 1)
        writer = run._supervisor.writer._process
        run.close("FINISHED")
    assert writer.returncode == -signal.SIGKILL  # It was not waited for.
    assert [warning.category for warning in caught] == [PerfkitWarning] and len(spools()) == 1
    run.log_metrics({"x": 2}, 2)
    run.ids()
    run.close("FINISHED")
    assert steps_of(client, only_run(client, "stages"), "x") == [0, 1, 2] and not spools()


@slow
def test_a_run_goes_on_when_mlruns_is_moved_from_under_it(client):
    store = ready_store("elsewhere")
    with (
        pytest.warns(PerfkitWarning, match="moved or deleted") as caught,
        TrackedRun("moved", store=store) as run,
    ):
        run.log_metrics({"x": 0}, 0)
        Path("mlruns").rename("unused")
        Path("elsewhere").rename("mlruns")
        ready_store("elsewhere")
        run.log_metrics({"x": 1}, 1)
    assert len(caught) == 1
    assert steps_of(store.client(), only_run(store.client(), "moved"), "x") == [1]
    (left,) = spools()
    assert left.store() == Store.chosen() and b'{"x": 0.0}' in left.read(0)[0][-1]


@slow
def test_where_mlruns_cannot_be_written_the_spool_waits_in_the_cache():
    Path("mlruns").touch()  # Stops root too, as no permission would.
    logger = mlflow_logger("blocked")
    assert logger.save_dir is None
    logger.log_metrics({"x": 1})
    with pytest.warns(PerfkitWarning, match="cache/perfkit/spool"):
        with pytest.raises(PerfkitError, match="no id yet"):
            _ = logger.run_id
        logger.finalize()

    Path("mlruns").unlink()
    assert [outcome.failed for outcome in deliver_leftovers(Store.chosen())] == [False]
    assert [run.data.metrics["x"] for run in runs_in(Store.chosen().client(), "blocked")] == [1]
