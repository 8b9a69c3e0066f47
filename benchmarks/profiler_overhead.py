"""What StepProfiler with MLflow logging adds to a step, averaged over a run.

    python benchmarks/profiler_overhead.py tiny     # target: under 0.3 ms
    python benchmarks/profiler_overhead.py 50ms     # target: under 2%
    python benchmarks/profiler_overhead.py 50ms --threads 2  # the same, with training on both of 2 cores

A plain trainer and a measured one take short turns on the same weights, so that the machine's drift hits
both alike. They share a thread, since two processes differ by more than the target, by their heaps alone.
Every step but Lightning's first counts, samples of memory and of the modules included. The writer is held
still in the plain side's turns, so that whatever it costs falls on the measured side. Samples and
flushes go by the clock, which also runs in the plain turns, so they count twice. The peer, measured
likewise, is Lightning's SimpleProfiler with the stock MLFlowLogger logging each step's time.
"""

import argparse
import contextlib
import logging
import math
import os
import statistics
import tempfile
import time
import warnings

import psutil
import pytorch_lightning as pl
import torch
from greenlet import getcurrent, greenlet
from torch import nn

import perfkit
from perfkit.tracking.installed import has_mlflow
from perfkit.tracking.store import Store

TURN_S = 0.05
PEER_TURNS = 60


class Task(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class LogStepTime(pl.Callback):
    def on_train_batch_start(self, *args):
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer, module, *args):
        module.log("step_ms", 1000 * (time.perf_counter() - self.began))


class Batches:
    """Hands the thread back after each turn, with the seconds that the turn's steps took."""

    def __init__(self, batch, steps_a_turn, turns):
        self.batch, self.steps_a_turn, self.turns = batch, steps_a_turn, turns

    def __len__(self):
        return self.steps_a_turn * self.turns + 2

    def __iter__(self):
        yield self.batch
        getcurrent().parent.switch()
        for _ in range(self.turns):
            began = time.perf_counter()
            yield from [self.batch] * self.steps_a_turn
            getcurrent().parent.switch(time.perf_counter() - began)
        yield self.batch


def train(side, net, batches):
    options = {"logger": False}
    if side == "perfkit":
        options = {
            "logger": has_mlflow() and perfkit.mlflow_logger("overhead"),
            "callbacks": [perfkit.StepProfiler()],
        }
    elif side == "stock":
        logger = has_mlflow() and pl.loggers.MLFlowLogger("overhead", tracking_uri=Store.chosen().uri)
        options = {
            "logger": logger,
            "callbacks": [LogStepTime()],
            "profiler": "simple",
            "log_every_n_steps": 1,
        }
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    pl.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(Task(net), batches)


def workload(case):
    """A network and a batch whose step is tiny, or takes about 50 ms here."""
    width, depth, rows = (8, 1, 4) if case == "tiny" else (256, 12, 256)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))
    for _ in range(0 if case == "tiny" else 4):
        times = []
        for batch in [torch.randn(rows, width)] * 5:
            began = time.perf_counter()
            net.zero_grad()
            net(batch).square().mean().backward()
            times.append(time.perf_counter() - began)
        rows = round(rows * 0.05 / statistics.median(times))
    return net, torch.randn(rows, width)


def measure(side, net, batches):
    """Milliseconds a step in each turn, plain and with `side`."""
    fits = {name: greenlet(train) for name in ("plain", side)}
    for name, fit in fits.items():
        fit.switch(name, net, batches)
    writers = psutil.Process().children()
    times = {name: [] for name in fits}
    try:
        for turn in range(batches.turns):
            for name in sorted(fits, reverse=turn % 2 == 1):
                for writer in writers:
                    writer.suspend() if name == "plain" else writer.resume()
                times[name].append(1000 * fits[name].switch() / batches.steps_a_turn)
    finally:
        for writer in writers:
            writer.resume()
    used, began = sum(sum(writer.cpu_times()[:2]) for writer in writers), time.perf_counter()
    for fit in reversed(fits.values()):
        fit.switch()
    if writers:
        waited = time.perf_counter() - began
        print(f"{side}: its writer used {used:.1f} s of CPU meanwhile; the end of fit took {waited:.1f} s")
    return times["plain"], times[side]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="+", choices=["tiny", "50ms"])
    parser.add_argument("--seconds", type=float, default=20, help="about how long each side trains")
    parser.add_argument("--threads", type=int, default=1, help="torch's threads; 1 leaves the writer a core")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if has_mlflow():
            Store.chosen().create()
        else:
            print("MLflow is not installed, so neither side logs.")
        for case in arguments.cases:
            net, batch = workload(case)
            steps_a_turn = round(TURN_S * (1000 if case == "tiny" else 20))
            sides = [
                ("perfkit", steps_a_turn, round(arguments.seconds / TURN_S)),
                ("stock", min(steps_a_turn, 4), PEER_TURNS),
            ]
            for side, steps, turns in sides[: 1 if arguments.no_peer else None]:
                plain, measured = measure(side, net, Batches(batch, steps, turns))
                added = [ours - theirs for ours, theirs in zip(measured, plain, strict=True)]
                base, mean = statistics.mean(plain), statistics.mean(added)
                error = 2 * statistics.stdev(added) / math.sqrt(turns)
                print(
                    f"{side}: {steps * turns} steps of {base:.2f} ms; adds {mean:.3f} ± {error:.3f} ms "
                    f"({mean / base:.1%}); in the median turn {statistics.median(added):.3f} ms"
                )


if __name__ == "__main__":
    main()
