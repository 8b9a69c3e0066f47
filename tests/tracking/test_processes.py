"""Signals, several ranks, several jobs, and a disk that takes nothing."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

from perfkit import load_plan
from perfkit.layer_parallel.planning.time_cache import TimeCache
from perfkit.tracking.spool import Spool
from perfkit.tracking.store import Store
from tests.support.budgets import Task, rows, train
from tests.support.ranks import forking_server, on_ranks
from tests.support.tracking import (
    REPOSITORY,
    deliver,
    only_run,
    python,
    runs_in,
    spawning,
    spools,
    steps_of,
    wait_until,
)
from tests.tracking import job as jobs

pytest.importorskip("mlflow")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("number", "writer_too"),
    [(signal.SIGTERM, True), (signal.SIGINT, True), (signal.SIGKILL, False), (signal.SIGKILL, True)],
    ids=["SIGTERM", "Ctrl-C", "SIGKILL", "SIGKILL for the writer too"],
)
def test_a_signal_loses_no_logged_step(client, number, writer_too, warm_start):
    warm_start("cold")  # The writer itself must get the signal, and see its parent die.
    trained = Path("trained")
    trained.touch()
    job = forking_server().Process(target=jobs.endless, args=(dict(os.environ),))
    job.start()
    try:
        # The writer takes its lock once it has set its signals aside.
        wait_until(
            lambda: any(
                b"time/step_ms" in b"".join(spool.read(0)[0]) and (spool.folder / "writer.lock").exists()
                for spool in spools()
            )
        )
        writers, signalled_ms = psutil.Process(job.pid).children(), time.time() * 1000
        os.kill(job.pid, number)
        for writer in writers if writer_too else ():  # A scheduler signals every process of a job.
            writer.send_signal(number)
        job.join(120)
        assert job.exitcode is not None
    finally:
        job.kill()
    if number == signal.SIGKILL and writer_too:
        (spool,) = spools()
        deliver(spool)
    elif number == signal.SIGKILL:
        wait_until(lambda: not spools())
    run = only_run(client, "job")
    points = client.get_metric_history(run.info.run_id, "time/step_ms")
    assert run.info.status == "KILLED"
    assert sorted(point.step for point in points) == list(range(len(points))) != []
    assert max(point.timestamp for point in points) > signalled_ms - 10_000
    if number != signal.SIGKILL:
        assert len(points) >= len(trained.read_text()) - (number == signal.SIGINT)
        assert run.data.metrics["summary/batches"] == len(points) and not spools()


@pytest.mark.parametrize("save", ["load_plan('plan.json').save('plan.json')", "cache.add({relu(2): 2.0})"])
def test_a_kill_in_the_middle_of_saving_leaves_the_earlier_file(save):
    script = f"""
import os, pathlib, signal
from perfkit import load_plan
from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.time_cache import TimeCache

def write_half(path, content):
    with path.open("wb", buffering=0) as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

relu, cache = lambda size: Kernel("relu", (size,)), TimeCache("cpu", "2")
cache.add({{relu(1): 1.0}})
pathlib.Path.write_bytes = write_half
{save}
"""
    plan = load_plan(REPOSITORY / "tests/samples/checkpoint-plan-v1.json")
    plan.save("plan.json")
    assert python("-c", script).wait() == -signal.SIGKILL
    assert load_plan("plan.json") == plan and list(TimeCache("cpu", "2").read().values()) == [1.0]


@pytest.mark.parametrize(("strategy", "stock"), [("ddp", True), ("ddp_spawn", True), ("ddp", False)])
def test_two_ranks_make_one_run_that_shows_the_straggler(client, strategy, stock):
    if strategy == "ddp":
        on_ranks(2, jobs.on_two_ranks, stock, strategy)
    else:
        with spawning() as spawned:
            jobs.on_two_ranks(stock, spawned)
    run = only_run(client, "job")
    for key in ("train_loss", "time/step_ms", "time/rank1/forward_ms", "throughput/samples_per_s"):
        assert steps_of(client, run, key) == list(range(12)), key
    metrics = run.data.metrics
    assert metrics["summary/rank1/forward_ms"] > metrics["summary/rank0/forward_ms"] + 15
    assert metrics["summary/samples"] == 96 and metrics["memory/rank1/peak_mib"] > 0
    assert metrics["throughput/samples_per_s"] == pytest.approx(8000 / metrics["time/step_ms"])
    assert run.data.params["world_size"] == "2" and run.info.status == "FINISHED" and not spools()


def test_eight_jobs_that_start_at_once_share_a_new_database():
    script = """
import os, sys
from perfkit.tracking.run import TrackedRun
with TrackedRun("crowd") as run:
    run.log_metrics({"pid": os.getpid()})
assert "mlflow" not in sys.modules and "torch" not in sys.modules
"""
    crowd = [python("-W", "error", "-c", script, stderr=subprocess.PIPE) for _ in range(8)]
    assert [job.communicate()[1] for job in crowd] == [""] * len(crowd)
    runs = runs_in(Store.chosen().client(), "crowd")
    assert sorted(run.data.metrics["pid"] for run in runs) == sorted(job.pid for job in crowd)
    assert os.listdir() == ["mlruns"]


def test_a_disk_that_is_full_from_the_start_costs_one_warning_and_no_point(client):
    ((weights, said),) = on_ranks(1, jobs.on_a_full_disk, 6)
    plain = train(Task, rows(6), measure=False).task.state_dict()
    assert all(torch.equal(weights[name], plain[name]) for name in plain)
    assert len(said) == 1 and "File too large" in said[0]
    run = only_run(client, "full")
    assert steps_of(client, run, "batch") == steps_of(client, run, "time/step_ms") == list(range(6))
    assert run.data.params["budget"] == "0.5" and run.info.status == "FINISHED"


def test_a_full_disk_does_not_stop_the_planners_compiler():
    Path("loop.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
import resource
from perfkit.core.jit import compiled
import loop
double = compiled(loop.double)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
assert double(2) == 4
"""
    assert python("-c", script, stderr=subprocess.PIPE).communicate()[1] == ""


def test_a_read_only_store_waits_in_the_users_cache(client):
    def obey_permissions():  # Root does only without CAP_DAC_OVERRIDE.
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP

    script = """
import os, sys
from perfkit.tracking.run import TrackedRun
if os.access("mlruns", os.W_OK):
    sys.exit(77)
with TrackedRun("read-only") as run:
    run.log_metrics({"x": 1})
"""
    paths = [Path("mlruns"), Path("mlruns/mlflow.db")]
    for path in paths:
        path.chmod(0o555)
    job = python("-c", script, stderr=subprocess.PIPE, preexec_fn=obey_permissions)
    said = job.communicate()[1]
    for path in paths:
        path.chmod(0o755)
    if job.returncode == 77:
        pytest.skip("permissions do not bind this user")
    assert job.returncode == 0 and said.count("PerfkitWarning") == 1 and "readonly database" in said
    (spool,) = Spool.all_under(Path("cache/perfkit/spool"))
    deliver(spool)
    assert only_run(client, "read-only").data.metrics["x"] == 1
