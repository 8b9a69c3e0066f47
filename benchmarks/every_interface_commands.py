"""The commands that every_interface.py times, and their inputs. All work in the current folder."""

import json
import random
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from every_interface_fits import model_and_batch

from perfkit.cli.self_check.processes import free_port
from perfkit.tracking import spool as records
from perfkit.tracking.identity import new_key
from perfkit.tracking.spool import Spool, SpoolHeader, now_ms, spool_roots
from perfkit.tracking.store import Store

RUNS = {"small": 2, "large": 24}


class Skipped(Exception):
    """A command cannot be timed here."""


def _device_graph(size: str) -> None:
    devices = range(2 if size == "small" else 8)
    gpu = {"type": "gpu", "peak_gflops": 200, "memory": 16, "mem_bandwidth": 900}
    links = [(a, b) for a in devices for b in devices if a != b]
    neighbours = [
        [{"device": b, "comm_channel": links.index((a, b))} for b in devices if b != a] for a in devices
    ]
    graph = {
        "devices": [gpu | {"neighbours": each} for each in neighbours],
        "comm_channels": [{"bandwidth": 128, "latency_ms": 0.01}] * len(links),
    }
    Path("devices.json").write_text(json.dumps(graph))


def _placements(size: str) -> None:
    """Writes placements that cut the model in two, each at another layer."""
    _device_graph(size)
    layers = range(len(model_and_batch(size)[0].body))
    Path(size).mkdir(exist_ok=True)
    for cut in range(1, 3 if size == "small" else 9):
        mapping = {f"body.{at}": int(at >= cut) for at in layers} | {"head": 1, "": 0}
        Path(size, f"{cut}.json").write_text(json.dumps(mapping))


def _metrics(generator: random.Random, size: str) -> dict[str, float]:
    keys = ["train_loss", "time/step_ms", *(f"logit/{at}" for at in range(100 * (size == "large")))]
    return {key: 1 + generator.random() for key in keys}


def _stored_runs(size: str) -> None:
    """The large runs are wide, with 100 metrics and 100 parameters, and no two have the same of those."""
    from mlflow.entities import Metric, Param

    store, generator = Store.chosen(), random.Random(0)
    client = store.client()
    if client.get_experiment_by_name(size):
        return
    experiment = client.create_experiment(size, store.artifact_root)
    for index in range(RUNS[size]):
        run_id = client.create_run(experiment, run_name=f"run-{index}").info.run_id
        points = [
            Metric(*item, step, step) for step in range(8) for item in _metrics(generator, size).items()
        ]
        params = [
            Param(f"option{at}", str(generator.random())) for at in range(3 if size == "small" else 100)
        ]
        client.log_batch(run_id, points, params)
        client.set_terminated(run_id)


def _unsent_runs(size: str) -> None:
    """Leaves what a sweep leaves if its store is down."""
    store, generator = Store.chosen(), random.Random(0)
    if any(map(Spool.all_under, spool_roots(store))):
        raise Skipped("it would also send other runs that wait on this machine")
    for index in range(RUNS[size] // 2):
        spool, now = Spool.create(spool_roots(store)[0]), now_ms()
        names = {"experiment": "unsent", "run_key": new_key(), "run_name": f"run-{index}"}
        spool.write_header(SpoolHeader(tracking_uri=store.uri, created_ms=now, **names))
        points = ([records.METRICS, now + step, step, _metrics(generator, size)] for step in range(10))
        spool.append(*points, [records.STATUS, now + 10, "FINISHED"], [records.CLOSED, now + 10])


def run_to_the_end(arguments: list[str]) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)


def _run_until_it_answers(arguments: list[str]) -> None:
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, *arguments, "--port", str(port)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    return
                time.sleep(0.1)
            raise subprocess.CalledProcessError(server.returncode, command, stderr="")
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()


@dataclass(frozen=True)
class Command:
    imports: str  # those that it cannot avoid
    small: str  # its arguments, in which MODEL stands for a model of that size
    large: str | None = None
    prepare: Callable[[str], None] = lambda size: None
    run: Callable[[list[str]], None] = run_to_the_end

    def arguments(self, size: str) -> list[str]:
        return getattr(self, size).replace("MODEL", f"every_interface_fits:{size}").split()


def _on_both(imports: str, arguments: str, prepare: Callable[[str], None] = lambda size: None) -> Command:
    return Command(imports, *(arguments.replace("SIZE", size) for size in ("small", "large")), prepare)


_ALL = "pytorch_lightning, mlflow, numba"
COMMANDS = {
    "help": Command("typer", "--help"),
    "checkpoint": _on_both(_ALL, "checkpoint MODEL --budget 0.5"),
    "place": _on_both(_ALL, "place MODEL --device-graph devices.json --output plan.json", _device_graph),
    "simulate": _on_both(
        "pytorch_lightning, numba", "simulate MODEL SIZE/1.json --device-graph devices.json", _placements
    ),
    "replay": _on_both(
        "pytorch_lightning", "replay MODEL SIZE --csv times.csv --batches 2 --device-map cpu,cpu", _placements
    ),
    "parallelize": Command(
        "pytorch_lightning, mlflow", "parallelize MODEL --devices 2", "parallelize MODEL --devices 8"
    ),
    "bench": Command(
        "torch, mlflow",
        "bench --layer linear --batch-size 4 --variant bf16 --runs 3 --repeats 2",
        "bench --batch-size 2 --variant bf16 --runs 3 --repeats 2",
    ),
    "compare": _on_both(
        "mlflow, matplotlib.figure", "compare --experiment SIZE --csv runs.csv --html runs.html", _stored_runs
    ),
    "sync": _on_both("mlflow", "sync", _unsent_runs),
    "ui": Command("mlflow.server", "ui", prepare=_stored_runs, run=_run_until_it_answers),
    "demo": Command(_ALL, "demo"),
    "check": Command("pytorch_lightning, numba", "check"),
}
