"""Signals, several ranks, and several jobs."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from perfkit.tracking.store import Store
from tests.tracking.support import only_run, python, runs_in, spools, steps_of, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_loses_no_logged_step(client, number):
    trained = Path("trained")
    trained.touch()

    def allow_interrupts():  # A shell's background job inherits SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    job = python("-m", "tests.tracking.job", "endless", "ours", preexec_fn=allow_interrupts)
    try:
        wait_until(lambda: any(b"time/step_ms" in b"".join(spool.read(0)[0]) for spool in spools()))
        writers = psutil.Process(job.pid).children()
        job.send_signal(number)
        if number != signal.SIGKILL:  # A scheduler signals every process of a job.
            for writer in writers:
                writer.send_signal(number)
        job.wait(120)
    finally:
        job.kill()
    if number == signal.SIGKILL:
        wait_until(lambda: not spools())
    run = only_run(client, "job")
    steps = steps_of(client, run, "time/step_ms")
    assert run.info.status == "KILLED" and not spools()
    assert steps == list(range(len(steps))) != []
    if number != signal.SIGKILL:
        assert len(steps) >= len(trained.read_text()) - (number == signal.SIGINT)
        assert run.data.metrics["summary/batches"] == len(steps)


@pytest.mark.parametrize(("strategy", "logger"), [("ddp", "stock"), ("ddp_spawn", "ours")])
def test_two_ranks_make_one_run_that_shows_the_straggler(client, strategy, logger):
    assert python("-m", "tests.tracking.job", strategy, logger).wait() == 0
    run = only_run(client, "job")
    for key in ("train_loss", "time/step_ms", "time/rank1/forward_ms", "throughput/samples_per_s"):
        assert steps_of(client, run, key) == list(range(12)), key
    metrics = run.data.metrics
    assert metrics["summary/rank1/forward_ms"] > metrics["summary/rank0/forward_ms"] + 15
    assert metrics["summary/samples"] == 96 and metrics["memory/rank1/peak_mib"] > 0
    assert metrics["throughput/samples_per_s"] == pytest.approx(8000 / metrics["time/step_ms"])
    assert run.data.params["world_size"] == "2" and run.info.status == "FINISHED" and not spools()


def test_jobs_that_start_at_once_share_a_new_database():
    script = """
import os, sys
from perfkit.tracking.run import TrackedRun
with TrackedRun("crowd") as run:
    run.log_metrics({"pid": os.getpid()})
assert "mlflow" not in sys.modules and "torch" not in sys.modules
"""
    jobs = [python("-W", "error", "-c", script, stderr=subprocess.PIPE) for _ in range(4)]
    assert [job.communicate()[1] for job in jobs] == [""] * len(jobs)
    runs = runs_in(Store.chosen().client(), "crowd")
    assert sorted(run.data.metrics["pid"] for run in runs) == sorted(job.pid for job in jobs)
    assert os.listdir() == ["mlruns"]
