"""Whatever a run is told arrives, stays apart from the rest, and can be found again."""

import contextlib
import csv
import errno
import os
import pickle
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from perfkit import mlflow_logger
from perfkit.errors import PerfkitWarning
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import METRICS, PARAMS, STATUS, Spool, now_ms
from perfkit.tracking.store import Store
from tests.support.tracking import (
    WriterInProcess,
    artifacts_of,
    deliver,
    only_run,
    perfkit,
    spooled,
    spools,
    steps_of,
)

pytest.importorskip("mlflow")
pytestmark = pytest.mark.usefixtures("quick_writer")
KEY = "a" * 32


def life(*records, **header):
    return spooled(Store.chosen().uri, "e", *records, run_key=KEY, run_name="run", **header)


def compared(*keys):
    options = [word for key in keys for word in ("--metric", key)]
    output, status = perfkit("compare", "run", *options, "--csv", "out.csv")
    assert status == 0, output
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    return [float(row[f"metric:{key}"]) for key in keys]


def test_distinct_keys_stay_distinct_in_any_order_and_are_found_as_typed(client):
    keys = ["error(x<0)", "error(x>0)", "error_x_0_", "recall@10", "k" * 300 + "1", "k" * 300 + "2"]
    for step, order in enumerate([keys, keys[::-1]]):  # The second is a resumed fit.
        points = [[METRICS, step, {key: keys.index(key)}] for key in order]
        for point in points:
            deliver(life(point, [PARAMS, point[2]], tags={"a<": "less", "a>": "more"}))
    run = only_run(client, "e")
    assert sorted(run.data.metrics.values()) == sorted(map(int, run.data.params.values())) == list(range(6))
    assert all(steps_of(client, run, name) == [0, 1] for name in run.data.metrics)
    assert {"less", "more"} <= set(run.data.tags.values())
    assert not [tag for tag in run.data.tags if tag.startswith(("perfkit.changed", "perfkit.earlier"))]
    assert compared(*keys) == list(range(6)) and compared("recall_10") == [3]


def test_a_released_runs_renamed_key_goes_on_and_is_found_as_typed(client):
    made = client.create_run(client.create_experiment("e"), tags={"perfkit.run_key": KEY}, run_name="run")
    client.log_metric(made.info.run_id, "acc_1", 0.5, step=0)
    assert compared("acc@1") == [0.5]
    deliver(life([METRICS, 1, {"acc@1": 0.75}]))
    assert steps_of(client, made, "acc_1") == [0, 1] and compared("acc@1") == [0.75]


def test_nested_and_long_parameters_are_kept_whole(client):
    logger = mlflow_logger("e")
    logger.log_hyperparams({"a/b": 1, "a": {"b": 2}, "long": "x" * 7000})
    logger.finalize()
    run = only_run(client, "e")
    assert (run.data.params["a/b"], run.data.params["a/b_"]) == ("1", "2")
    assert list(artifacts_of(run).values()) == [b"x" * 7000]


def test_every_value_of_a_parameter_a_tag_and_a_file_stays(client):
    for value in "abca":
        spool = life([PARAMS, {"budget": value}], tags={"note": value})
        for _ in range(2):  # The same content again is no new version.
            spool.add_artifact("plans/a.json", lambda file, value=value: file.write_text(value))
        deliver(spool)
    run = only_run(client, "e")
    tags = run.data.tags
    assert (run.data.params["budget"], tags["perfkit.changed.budget"], tags["note"]) == ("a", "a", "a")
    assert [tags[f"perfkit.earlier.{number}.perfkit.changed.budget"] for number in (1, 2)] == ["b", "c"]
    assert [tags[f"perfkit.earlier.{number}.note"] for number in (1, 2, 3)] == ["a", "b", "c"]
    earlier = {f"earlier/plans/a.{number}.json": it.encode() for number, it in enumerate("abc", 1)}
    assert artifacts_of(run) == {"plans/a.json": b"a"} | earlier


def test_a_point_that_the_store_cannot_take_costs_only_itself(client):
    with pytest.warns(PerfkitWarning) as caught, TrackedRun("e") as run:
        run.log_points([(now_ms(), step, {"x": 1}) for step in (0, 10**19, float("nan"), -(10**30), 1)])
    assert steps_of(client, only_run(client, "e"), "x") == [0, 1] and len(caught) == 2


def full(*args):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "fault", ["emptied", "refilled", "cut", "deleted", "full", "all full", "all full at first"]
)
def test_a_spool_that_fails_loses_nothing_while_the_store_works(client, monkeypatch, fault):
    def fill(where):
        for name in ("append_lines", "add_artifact"):
            usual = getattr(Spool, name)
            monkeypatch.setattr(
                Spool, name, lambda it, *args, f=usual: (full if where in str(it.folder) else f)(it, *args)
            )

    Path("model.ckpt").write_bytes(weights := os.urandom(2**21))
    if fault == "all full at first":
        fill("")
    with pytest.warns(PerfkitWarning) as caught, TrackedRun("e") as run:
        run.log_params({"rate": 1})
        for step in range(30):
            if step == 10:
                run.ids()  # The store has the first ten, and not the next ten.
            elif step == 20 and "full" in fault:
                fill("mlruns" if fault == "full" else "")
            elif step == 20 and fault == "deleted":
                shutil.rmtree("mlruns/.perfkit-spool")
            elif step == 20:
                records = spools()[0].folder / "records.jsonl"
                os.truncate(records, records.stat().st_size - 100 if fault == "cut" else 0)
                if fault == "refilled":  # as by the writer's system metrics
                    spools()[0].append(*[[METRICS, now_ms(), 0, {"system/x": 1}]] * 40)
            run.log_metrics({"x": step}, step)
        run.log_artifact("report.html", "page")
        run.log_file("model/model.ckpt", "model.ckpt")
    stored = only_run(client, "e")
    assert steps_of(client, stored, "x") == list(range(30)) and stored.data.params == {"rate": "1"}
    assert artifacts_of(stored) == {"report.html": b"page", "model/model.ckpt": weights}
    assert stored.info.status == "FINISHED" and len(caught) == 1
    assert perfkit("sync") == ("Nothing is waiting to be sent.", 0)


def test_a_record_after_a_torn_one_and_a_shortened_spool_are_sent(client):
    spool = life()
    spool.append_lines(b'["system", 17')
    spool.append([METRICS, now_ms(), 0, {"x": 1}])
    spool.mark_delivered(10_000)
    assert deliver(spool) == [] and only_run(client, "e").data.metrics == {"x": 1}


def test_a_deleted_runs_successor_has_its_parameters_and_the_spools_points(client):
    deliver(life([PARAMS, {"of an earlier fit": "1"}]))
    with pytest.warns(PerfkitWarning, match="was deleted"), contextlib.closing(TrackedRun("e")) as run:
        run.continue_run(KEY, "run")
        run.log_params({"a@": 2})
        run.log_metrics({"x": 0}, 0)
        client.delete_run(run.ids()[0])
        run.log_metrics({"x": 1}, 1)
        with pytest.raises(Exception, match="active"):
            run._supervisor.writer.hurry()  # A real writer tries again.
    successor = only_run(client, "e")
    assert successor.data.params == {"of an earlier fit": "1", "a_": "2"}
    assert steps_of(client, successor, "x") == [0, 1] and run.ids()[0] == successor.info.run_id


def test_a_worker_that_logs_and_ends_leaves_the_status_alone(client, monkeypatch):
    run = TrackedRun("e")
    with monkeypatch.context() as spawning:
        spawning.setattr("perfkit.tracking.identity.get_spawning_popen", object)
        worker = pickle.loads(pickle.dumps(run))
    worker.identity.maker = 0
    worker.log_metrics({"ready": 1})  # It is the first, and so creates the run.
    worker.close()
    assert only_run(client, "e").info.status == "RUNNING"
    run.close("FINISHED")
    assert only_run(client, "e").info.status == "FINISHED"


@pytest.mark.parametrize("late", [None, "by id", "by checkpoint", "by checkpoint, with no points"])
def test_a_clock_that_is_behind_still_sets_the_status(client, monkeypatch, late):
    with TrackedRun("e") as first:
        first.log_metrics({"x": 1}, 0)
    run_id, clock = first.ids()[0], time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() - 600 * 10**9)
    if late:
        by_id = late == "by id"
        points = [[METRICS, 1, {"x": 1}]] if late == "by checkpoint" else []
        header = {"run_key": run_id if by_id else first.header.run_key, "created_ms": now_ms() - 1}
        records = [STATUS, "RUNNING"], *points, [STATUS, "FAILED"]
        deliver(spooled(first.store.uri, "e", *records, must_exist=by_id, **header))
    else:
        with pytest.raises(ZeroDivisionError), TrackedRun("e", run_id=run_id):
            raise ZeroDivisionError
    assert client.get_run(run_id).info.status == "FAILED"


def test_a_third_fit_whose_clock_is_behind_sets_the_status_through_sync(client, monkeypatch):
    with TrackedRun("e") as first:
        key = first.header.run_key
    with TrackedRun("e", run_id=first.ids()[0]):
        pass
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() - 600 * 10**9)
    monkeypatch.setattr(WriterInProcess, "finish", lambda self: False)  # The store is down.
    third = TrackedRun("e")
    third.continue_run(key, None)
    with pytest.raises(ZeroDivisionError), third:
        raise ZeroDivisionError
    assert only_run(client, "e").info.status == "FINISHED"
    deliver(*spools())
    assert only_run(client, "e").info.status == "FAILED"


def test_a_late_resumed_fit_leaves_the_status_of_a_later_one_that_created_the_run(client):
    second = life(created_ms=2000)
    second.append([STATUS, 2001, "RUNNING"], [STATUS, 3000, "FAILED"])
    deliver(life([STATUS, "RUNNING"], [STATUS, "FINISHED"], created_ms=4000))
    deliver(second)
    assert only_run(client, "e").info.status == "FINISHED"


def test_with_no_room_and_no_store_only_points_are_dropped(client, monkeypatch):
    with pytest.warns(PerfkitWarning) as caught, TrackedRun("e") as run, monkeypatch.context() as nowhere:
        nowhere.setattr(Spool, "create", full)
        nowhere.setattr("perfkit.tracking.from_memory.send_from_memory", full)
        nowhere.setattr("perfkit.tracking.supervisor._MOST_IN_MEMORY_BYTES", 1000)
        run.close()
        run.log_params({"rate": 1})
        run.log_points([(now_ms(), step, {"x": step}) for step in range(100)])
        run.close()
    stored = only_run(client, "e")
    assert any("older half" in str(warning.message) for warning in caught)
    assert stored.data.params == {"rate": "1"} and 40 < len(steps_of(client, stored, "x")) < 60


def test_with_no_room_a_file_that_needs_a_disk_holds_back_no_checkpoint(client, monkeypatch):
    bucket = mock.Mock(spec=["log_artifact"])
    monkeypatch.setattr("perfkit.tracking.from_memory.get_artifact_repository", lambda uri: bucket)
    Path("model.ckpt").write_bytes(bytes(2**21))
    with pytest.warns(PerfkitWarning), TrackedRun("e") as run, monkeypatch.context() as no_room:
        run.close()
        no_room.setattr(Spool, "create", full)
        run.log_artifact("report.html", "page")
        run.log_file("model/model.ckpt", "model.ckpt")
        run.close()
    bucket.log_artifact.assert_called_once_with(str(Path("model.ckpt").absolute()), "model")
    assert artifacts_of(only_run(client, "e")) == {"report.html": b"page"}  # once there was room


@pytest.mark.parametrize("status", ["RUNNING", "FINISHED"])
def test_a_late_spool_leaves_the_status_of_the_fit_that_followed_it(client, status):
    first = life(created_ms=1000)
    first.append([STATUS, 1000, "RUNNING"], [METRICS, 2000, 50, {"x": 1}], [STATUS, 3000, "FAILED"])
    second = life([METRICS, 45, {"x": 1}], [STATUS, status], created_ms=4000)
    with pytest.MonkeyPatch.context() as alive:
        alive.setattr("perfkit.tracking.delivery.Delivery.end_abandoned_run", lambda self: None)
        deliver(second)
    deliver(first)
    assert only_run(client, "e").info.status == status


@pytest.mark.parametrize("holder", ["producer", "writer"])
def test_sync_fails_while_another_process_holds_something_unsent(client, holder):
    spool = life([METRICS, 0, {"x": 1}])
    with spool.lock(holder):
        output, status = perfkit("sync")
        assert status == 1 and "is waiting" in output
        deliver(spool)
        assert perfkit("sync")[1] == 0
