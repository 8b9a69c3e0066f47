"""How long `perfkit compare` takes on 200 runs of 10,000 steps, from start to exit. Target: under 10 s.

    python benchmarks/compare_speed.py [--folder KEEP_THE_STORE_HERE] [--server]

Each run has its step time and loss at every step, the step's parts and memory at every hundredth, 20
parameters and a checkpoint plan of 500 values. The peer is MLflow's client fetching the same runs' loss
histories, timed on a few of them.
"""

import argparse
import contextlib
import os
import random
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.report.runs import PARTS
from perfkit.tracking.store import Store

RUNS, STEPS, PEER_RUNS = 200, 10_000, 5
EXPERIMENT = "sweep"
# MLflow's client would take ten minutes to log these points.
HISTORY = """
WITH RECURSIVE steps(step) AS
(SELECT :every - 1 UNION ALL SELECT step + :every FROM steps WHERE step < :last - 1)
INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan)
SELECT :key, :value * (1 + (random() % 100) / 2000.0), :start + step, :run, step, 0 FROM steps"""


def build(store):
    from mlflow.entities import Metric, Param

    client, generator, histories = store.client(), random.Random(0), []
    experiment = client.create_experiment(EXPERIMENT, store.artifact_root)
    for index in range(RUNS):
        run_id = client.create_run(experiment, index + 1, run_name=f"run-{index}").info.run_id
        step_ms, peak = generator.uniform(80, 160), generator.uniform(200, 900)
        times = {"step_ms": step_ms} | dict.fromkeys(PARTS, step_ms / len(PARTS))
        last = {f"time/{key}": ms for key, ms in times.items()} | {"memory/peak_mib": peak, "train_loss": 0.5}
        summary = {
            f"summary/{key}{end}": value * factor
            for key, value in (times | {"samples_per_s": 32_000 / step_ms}).items()
            for end, factor in (("", 1), ("_low", 0.98), ("_high", 1.02))
        }
        metrics = last | summary | {"summary/peak_mib": peak, "summary/activation_mib": peak / 2}
        params = {f"option{at}": "fixed" for at in range(17)} | {"lr": index, "seed": index, "batch_size": 32}
        client.log_batch(
            run_id,
            [Metric(key, value, 0, STEPS - 1) for key, value in metrics.items()],
            [Param(key, str(value)) for key, value in params.items()],
        )
        client.log_text(run_id, plan(generator).to_json(), "plans/checkpoint.json")
        client.set_terminated(run_id)
        for key, value in last.items():
            every = 1 if key in ("time/step_ms", "train_loss") else 100
            histories.append(
                {
                    "run": run_id,
                    "key": key,
                    "value": value,
                    "every": every,
                    "last": STEPS,
                    "start": index * STEPS + 1,
                }
            )
    execute(store, HISTORY, histories)


def plan(generator):
    sizes = {"plain_activation_bytes": 1000, "activation_bytes": generator.randrange(200, 900)}
    recompute = {f"blocks.{at}.act:gelu#0": "once" for at in generator.sample(range(600), 500)}
    return CheckpointPlan(
        model="Net",
        parameter_count=1,
        input_shapes=[],
        plain_step_ms=1,
        recompute_ms=1,
        recompute=recompute,
        **sizes,
    )


def execute(store, statement, rows=((),)):
    with contextlib.closing(sqlite3.connect(store.database)) as connection, connection:
        connection.execute("PRAGMA cache_size = -1000000")
        connection.executemany(statement, rows)


def time_compare(label, uri, folder, repeats):
    command = [sys.executable, "-m", "perfkit", "compare", "--experiment", EXPERIMENT, "--tracking-uri", uri]
    command += ["--metric", "time/step_ms", "--csv", folder / "runs.csv", "--html", folder / "report.html"]
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds.append(time.perf_counter() - start)
        assert f"run-{RUNS - 1}" in output and "also recomputes" in output and "frontier" in output
    print(f"perfkit compare, {label}: {statistics.median(seconds):.1f} s", flush=True)


def time_peer(store):
    client = store.client()
    runs = client.search_runs(
        [client.get_experiment_by_name(EXPERIMENT).experiment_id], max_results=PEER_RUNS
    )
    start = time.perf_counter()
    assert all(len(client.get_metric_history(run.info.run_id, "train_loss")) >= STEPS for run in runs)
    seconds = (time.perf_counter() - start) * RUNS / PEER_RUNS
    print(f"MLflow's client, one metric's histories, scaled from {PEER_RUNS} runs: {seconds:.1f} s")


@contextlib.contextmanager
def server(store):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "perfkit", "ui", "--port", str(port), "--tracking-uri", store.uri]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="build the store here, or use the one that is there")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--server", action="store_true", help="also read it through a server on loopback")
    options = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        store = Store.at(f"sqlite:///{folder}/mlflow.db")
        if not store.database.exists():
            build(store)
        time_compare("SQLite", store.uri, folder, options.repeats)
        execute(store, "UPDATE latest_metrics SET key = 'hidden/' || key WHERE key LIKE 'summary/%'")
        try:
            time_compare("SQLite, no run has a summary yet", store.uri, folder, options.repeats)
        finally:
            execute(store, "UPDATE latest_metrics SET key = substr(key, 8) WHERE key LIKE 'hidden/%'")
        if options.server:
            with server(store) as uri:
                time_compare("through a server", uri, folder, options.repeats)
        time_peer(store)


if __name__ == "__main__":
    main()
