"""The parallel planner's searches on A100 profiles: step times, and how long the searches take.

    python benchmarks/parallel_planner.py [--deeppool FOLDER] [--only models|forks]

FOLDER holds DeepPool's A100_*.prof files, and its planner's recorded results in baseline.json.
The first run also traces the three models, which takes about a minute.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.command.sources import network_of
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.planning.layers import Input, Network, SplittableLayer
from perfkit.layer_parallel.planning.planner import plan_parallel
from perfkit.layer_parallel.planning.profile import DEEPPOOL_BANDWIDTH, DEEPPOOL_LATENCY_MS, Profile
from perfkit.report.tables import Table, print_tables

SHARED = Path(__file__).resolve().parents[2] / "shared" / "deeppool"
PROFILES = {
    "vgg16": "A100_vgg.prof",
    "inception_v3": "A100_inception.prof",
    "wide_resnet101_2": "A100_wrn.prof",
}
DEVICES = (4, 8, 16, 32, 64)
FORKS = ((2, 4), (4, 4), (4, 16), (8, 4))  # chains, and convolutions in each
BATCH_SIZE, TARGET_S = 32, 5.0
HEADER = [
    "Devices",
    "Data parallel ms",
    "Chain ms",
    "Jia ms",
    "Multi-chain ms",
    "Speed-up",
    "Used",
    "Search s",
]


def searched(network, profile, devices):
    """The plan, and the seconds of all four searches, with the making of their cost tables."""
    started = time.perf_counter()
    plan = plan_parallel(network, Machine(devices, DEEPPOOL_BANDWIDTH, DEEPPOOL_LATENCY_MS), profile)
    seconds = time.perf_counter() - started
    totals = list(plan.searches_ms.values())
    assert plan.devices_used <= devices and totals == sorted(totals, reverse=True)
    figures = [f"{ms:.2f}" for ms in totals]
    return seconds, [
        str(devices),
        *figures,
        f"{totals[0] / totals[-1]:.2f}×",
        str(plan.devices_used),
        f"{seconds:.2f}",
    ]


def models(folder):
    recorded = folder / "baseline.json"
    baseline = json.loads(recorded.read_text())["models"] if recorded.exists() else {}
    rows, met = [], True
    for name, file in PROFILES.items():
        network, profile = network_of(name, BATCH_SIZE), Profile.load(folder / file)
        # DeepPool's least limited runs.
        theirs = {run["gpus"]: run for run in baseline.get(name, {}).get("runs", ())}
        for devices in DEVICES:
            seconds, row = searched(network, profile, devices)
            run = theirs.get(devices)
            peer = f"{run['speedup_over_data_parallel']:.2f}× on {run['max_gpus_used']}" if run else ""
            rows.append([name, *row, peer])
            met &= seconds < TARGET_S or (name, devices) != ("inception_v3", 8)
    return Table(f"Models, batch {BATCH_SIZE}", ["Model", *HEADER, "DeepPool's speed-up"], rows), met


def fork(chains, length, front_heavy):
    """Convolutions on 35×35 pixels. A front-heavy chain begins with about eight times the work."""
    layers = [SplittableLayer(("", "other", 0))]

    def conv(source, filters, window=3):
        shape = layers[source].shape or (BATCH_SIZE, 64, 35, 35)
        kernel = Kernel("conv", shape, filters=filters, window=(window,) * 2, padding=(window // 2,) * 2)
        moved = Input(source, shape, needs_gradient=source > 0)
        weight_bytes = 4 * filters * shape[1] * window**2
        layers.append(
            SplittableLayer(
                (f"conv{len(layers)}", "conv", 0), [moved], kernel.output_shape, [kernel], [], weight_bytes
            )
        )
        return len(layers) - 1

    stem, ends = conv(0, 288 if front_heavy else 96), []
    for _ in range(chains):
        end = conv(stem, 96, 5 if front_heavy else 3)
        for _ in range(length - 1):
            end = conv(end, 96)
        ends.append(Input(end, layers[end].shape))
    joined = (BATCH_SIZE, 96 * chains, 35, 35)
    layers.append(SplittableLayer(("", "cat", 0), ends, joined, [Kernel("cat", joined, groups=chains)]))
    layers.append(SplittableLayer(("", "other", 1), [Input(len(layers) - 1, joined)]))
    return Network("fork", [[BATCH_SIZE, 64, 35, 35]], BATCH_SIZE, layers)


def forks(folder):
    profile = Profile.load(folder / PROFILES["inception_v3"])
    rows = [
        [f"{chains} × {length}, {kind}", *searched(fork(chains, length, kind != "even"), profile, devices)[1]]
        for chains, length in FORKS
        for kind in ("even", "front-heavy")
        for devices in DEVICES
    ]
    return Table(f"Forks of k chains of n convolutions, batch {BATCH_SIZE}", ["k × n", *HEADER], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppool", type=Path, default=SHARED)
    parser.add_argument("--only", choices=["models", "forks"])
    options = parser.parse_args()
    if not options.deeppool.is_dir():
        sys.exit(f"{options.deeppool} is no folder. Give --deeppool, with DeepPool's A100_*.prof files.")
    met = True
    if options.only != "forks":
        table, met = models(options.deeppool)
        print_tables(
            [table], [f"Inception v3 on 8 devices in under {TARGET_S:g} s: {'met' if met else 'MISSED'}"]
        )
    if options.only != "models":
        print_tables([forks(options.deeppool)])
    sys.exit(not met)


if __name__ == "__main__":
    main()
