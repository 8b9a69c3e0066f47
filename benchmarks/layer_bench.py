"""Whether layer benchmarks can be believed, on every built-in layer.

    python benchmarks/layer_bench.py agreement   # target: within 5% of torch.utils.benchmark's median
    python benchmarks/layer_bench.py itself      # target: called different in at most 1 of 10 trials

For `agreement` the two tools time the same layer, inputs and threads. They take short turns, because a
shared machine's speed changes within a second, and the ratio is the median over the turns. For `itself`
a sweep with the default settings runs the control twice, under two names.
"""

import argparse
import statistics
import sys

import torch
from torch.utils.benchmark import Timer

import perfkit
from perfkit.bench.layers import LAYERS, builder_of
from perfkit.bench.ratios import CaseRatios
from perfkit.bench.sweep import Sweep
from perfkit.formats.bench_config import SweepConfig


def agreement(options):
    print(f"{'layer':14}{'perfkit ms':>12}{'torch ms':>12}{'ratio':>8}   quartiles of the turns")
    worst = 0.0
    for name in options.layers:
        work = builder_of(name, {}, name)(options.batch_size).to(torch.device(options.device))
        timer = Timer(
            "layer.zero_grad(); loss_fn(layer(*inputs)).backward()",
            globals={"layer": work.module, "inputs": work.inputs, "loss_fn": work.loss_fn},
            num_threads=options.threads,
        )
        ours, theirs = [], []
        for _ in range(options.turns):
            result = perfkit.benchmark(work.module, *work.inputs, loss_fn=work.loss_fn, runs=3)
            ours.append(result.wall.median_ms)
            theirs.append(timer.blocked_autorange(min_run_time=0.03).median * 1000)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
        worst = max(worst, abs(ratio - 1))
        medians = f"{statistics.median(ours):12.4f}{statistics.median(theirs):12.4f}"
        print(f"{name:14}{medians}{ratio:8.3f}   {low:.3f} to {high:.3f}")
    print(f"The largest difference is {worst:.1%}.")
    return worst <= 0.05


def itself(options):
    print(f"{'layer':14}{'different':>10}{'interval':>10}   each trial")
    sweeps = [
        Sweep(
            SweepConfig(
                layers=options.layers,
                variants={"again": "control"},
                seed=seed,
                threads=options.threads,
                device=options.device,
            ),
            "layer_bench.py",
        )
        for seed in range(options.trials)
    ]
    alarms = []
    with sweeps[0].workers() as pool:
        for name in options.layers:
            pairs = (sweep.measure(pool, name, options.batch_size) for sweep in sweeps)
            ratios = [CaseRatios.over(again, control).time for control, again in pairs]
            alarms.append(sum(ratio.differs for ratio in ratios))
            half_width = statistics.median((ratio.high - ratio.low) / 2 for ratio in ratios)
            trials = " ".join(f"{ratio.value:.3f}{'*' if ratio.differs else ' '}" for ratio in ratios)
            print(f"{name:14}{alarms[-1]:10}{f'±{half_width:.1%}':>10}   {trials}")
    print(f"Called different in {sum(alarms)} of {options.trials * len(alarms)} trials.")
    return max(alarms) <= options.trials / 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["agreement", "itself"])
    parser.add_argument("--layers", nargs="+", default=list(LAYERS), choices=list(LAYERS))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    met = {"agreement": agreement, "itself": itself}[options.check](options)
    print("The target is met." if met else "The target is missed.")
    sys.exit(not met)
