"""What StepProfiler with MLflow logging adds to a step, averaged over a run.

    python benchmarks/profiler_overhead.py tiny     # target: under 0.3 ms
    python benchmarks/profiler_overhead.py 50ms     # target: under 2%

A plain trainer and a measured one run in two processes and take short turns, so that the machine's
drift hits both alike. Every step but Lightning's first counts, memory samples included. The writer is
held still in the plain side's turns, so that whatever it costs falls on the measured side. The peer,
measured likewise, is Lightning's SimpleProfiler with the stock MLFlowLogger logging each step's time.
"""

import argparse
import contextlib
import logging
import math
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import psutil
import pytorch_lightning as pl
import torch
from torch import nn

import perfkit
from perfkit.tracking.store import Store

TURN_S = 0.2
SATURATED_TURN_S = 1.2  # Long enough for the writer to see that training has every core.


class Mlp(pl.LightningModule):
    def __init__(self, width, depth):
        super().__init__()
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))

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
    """Waits for its side's turn, and reports how long the turn's steps took."""

    def __init__(self, batch, steps_a_turn, turns, pipe):
        self.batch, self.steps_a_turn, self.turns, self.pipe = batch, steps_a_turn, turns, pipe

    def __len__(self):
        return self.steps_a_turn * self.turns + 2

    def __iter__(self):
        yield self.batch
        self.pipe.send("ready")
        for _ in range(self.turns):
            self.pipe.recv()
            began = time.perf_counter()
            yield from [self.batch] * self.steps_a_turn
            self.pipe.send(time.perf_counter() - began)
        self.pipe.recv()
        yield self.batch


def train(side, shape, threads, steps_a_turn, turns, pipe):
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows, width, depth = shape
    options = {"logger": False}
    if side == "perfkit":
        options = {"logger": perfkit.mlflow_logger("overhead"), "callbacks": [perfkit.StepProfiler()]}
    elif side == "stock":
        logger = pl.loggers.MLFlowLogger("overhead", tracking_uri=Store.chosen().uri)
        options = {
            "logger": logger,
            "callbacks": [LogStepTime()],
            "profiler": "simple",
            "log_every_n_steps": 1,
        }
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options)
    trainer.fit(Mlp(width, depth), Batches(torch.randn(rows, width), steps_a_turn, turns, pipe))


def shape_for(case):
    """Rows, width and depth of a model whose step is tiny, or takes about 50 ms here."""
    if case == "tiny":
        return 4, 8, 1
    model, rows = Mlp(256, 12), 256
    optimizer = model.configure_optimizers()
    for _ in range(4):
        times = []
        for batch in [torch.randn(rows, 256)] * 5:
            began = time.perf_counter()
            optimizer.zero_grad()
            model.training_step(batch, 0).backward()
            optimizer.step()
            times.append(time.perf_counter() - began)
        rows = round(rows * 0.05 / statistics.median(times))
    return rows, 256, 12


def measure(side, shape, threads, steps_a_turn, turns):
    """Milliseconds a step in each turn, plain and with `side`."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, {}
    for name in ("plain", side):  # One after the other, so that the writer's start is not got over early.
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(
            target=train, args=(name, shape, threads, steps_a_turn, turns, theirs)
        )
        processes[name].start()
        theirs.close()
        pipes[name].recv()
    writers = psutil.Process(processes[side].pid).children()
    times = {name: [] for name in pipes}
    try:
        for turn in range(turns):
            for name in sorted(pipes, reverse=turn % 2 == 1):
                for writer in writers:
                    writer.suspend() if name == "plain" else writer.resume()
                time.sleep(0.01)  # The other side's threads spin for a moment before they sleep.
                pipes[name].send("go")
                times[name].append(1000 * pipes[name].recv() / steps_a_turn)
    finally:
        for writer in writers:
            writer.resume()
    for name, process in processes.items():
        pipes[name].send("end")
        process.join()
    return times["plain"], times[side]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=["tiny", "50ms"])
    parser.add_argument("--seconds", type=float, default=20, help="about how long each side trains")
    parser.add_argument("--threads", type=int, default=1, help="torch's threads; 1 leaves the writer a core")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    turn_s = TURN_S if arguments.threads == 1 else SATURATED_TURN_S
    shape, turns = shape_for(arguments.case), round(arguments.seconds / turn_s)
    steps_a_turn = round(turn_s * (1000 if arguments.case == "tiny" else 20))
    sides = [("perfkit", steps_a_turn, turns), ("stock", min(steps_a_turn, 20), 10)]
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Store.chosen().create()
        for side, steps, count in sides[: 1 if arguments.no_peer else None]:
            plain, measured = measure(side, shape, arguments.threads, steps, count)
            added = [ours - theirs for ours, theirs in zip(measured, plain, strict=True)]
            base, mean = statistics.mean(plain), statistics.mean(added)
            error = 2 * statistics.stdev(added) / math.sqrt(count)
            print(
                f"{side}: {steps * count} steps of {base:.2f} ms; adds {mean:.3f} ± {error:.3f} ms "
                f"({mean / base:.1%}); in the median turn {statistics.median(added):.3f} ms"
            )


if __name__ == "__main__":
    main()
