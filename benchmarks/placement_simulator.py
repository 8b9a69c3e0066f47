"""The simulator's speed on one core beside Exprimo's, and how its time grows with layers and devices.

    python benchmarks/placement_simulator.py [--exprimo FOLDER]

FOLDER holds Exprimo's nine scenarios and its recorded times, in baseline.json. Without it, only
the growth is measured.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.run_config import SharedOptions, SimulatorOptions
from perfkit.placement.exprimo.net import Net
from perfkit.placement.exprimo.run_config import RunConfig
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.report.tables import Table, print_tables

SHARED = Path(__file__).resolve().parents[2] / "shared" / "exprimo"


def microseconds_each(problem, rows):
    def once():
        start = time.perf_counter()
        problem.evaluate(rows)
        return time.perf_counter() - start

    return min(once() for _ in range(5)) / len(rows) * 1e6


def beside_exprimo(folder):
    table = []
    for name, baseline in json.loads((folder / "baseline.json").read_text())["scenarios"].items():
        config = RunConfig.load(folder / f"{name}.json")
        files = Net.load(config.net_path), DeviceGraph.load(config.device_graph_path), config.simulator
        one, every = (
            PlacementProblem.of_net(*files, SharedOptions(n_threads=threads)) for threads in (1, -1)
        )
        rows = one.space.random(1000, np.random.default_rng(0))
        ours, theirs = microseconds_each(one, rows), baseline["cpu_ms_per_evaluation"]["random"] * 1000
        figures = (
            f"{theirs:,.0f}",
            f"{ours:.1f}",
            f"{theirs / ours:,.0f}×",
            f"{microseconds_each(every, rows):.1f}",
        )
        table.append([name, *figures])
    header = ["scenario", "Exprimo, recorded", "perfkit, one core", "speed-up", "perfkit, all cores"]
    return Table("Microseconds for one random placement", header, table)


def residual_net(layers):
    convolution = {"type": "Convolution", "filter": [3, 3, -1, 16], "strides": [1] * 4, "padding": "SAME"}
    entries = {"0": {"type": "Input", "tensor": [1, 16, 16, 16]}}
    for at in range(1, layers):
        joining = {"type": "Elementwise", "parents": [str(at - 3), str(at - 1)]}
        entries[str(at)] = joining if at % 3 == 0 else {**convolution, "parents": [str(at - 1)]}
    return Net.from_data({"layers": entries}, "made")


def gpus(count):
    gpu = {"peak_gflops": 14000, "memory": 32, "mem_bandwidth": 900}
    links = [[{"device": b, "comm_channel": a} for b in range(count) if b != a] for a in range(count)]
    devices = [{**gpu, "neighbours": own} for own in links]
    return DeviceGraph.model_validate({"devices": devices, "comm_channels": [{"bandwidth": 128}] * count})


def growth():
    counts, table = (4, 16, 64), []
    for layers in (100, 1000, 10_000):
        net, row = residual_net(layers), [f"{layers:,}"]
        for devices in counts:
            problem = PlacementProblem.of_net(
                net, gpus(devices), SimulatorOptions(), SharedOptions(n_threads=1)
            )
            rows = problem.space.random(200_000 // layers, np.random.default_rng(0))
            row.append(f"{microseconds_each(problem, rows) / layers * 1000:.0f}")
        table.append(row)
    return Table("Nanoseconds a layer, on one core", ["layers", *(f"{n} devices" for n in counts)], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exprimo", type=Path, default=SHARED, metavar="FOLDER")
    folder = parser.parse_args().exprimo
    if folder.is_dir():
        print_tables([beside_exprimo(folder), growth()])
    else:
        print_tables([growth()], [f"{folder} is absent, so there is no comparison with Exprimo."])
