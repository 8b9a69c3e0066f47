"""Layers and variants for the tests. Sweeps name them by import path."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

from perfkit.bench.report import BenchmarkReport
from perfkit.bench.sweep import Sweep
from perfkit.bench.worker_pool import WorkerPool
from perfkit.formats.bench_config import SweepConfig
from perfkit.formats.bench_results import SweepResults

HERE = "tests.bench.support"
QUICK = {"runs": 3, "repeats": 1, "warmup": 1}
NASTY = "=SUM(A1) <script>'\"[bold]$x$\x1b[2J"


class FakeTime:
    now = 0.0
    slowdown = 0.0  # a share more for each second that has passed

    def perf_counter(self):
        return self.now

    def spend(self, ms):
        self.now += ms / 1000 * (1 + self.slowdown * self.now)


CLOCK = FakeTime()


class Costly(nn.Module):
    """Takes the fake clock's time."""

    def __init__(self, forward_ms=2.0, backward_ms=5.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.forward_ms, self.backward_ms = forward_ms, backward_ms

    def forward(self, x):
        CLOCK.spend(self.forward_ms() if callable(self.forward_ms) else self.forward_ms)
        y = x * self.weight
        if y.requires_grad:
            y.register_hook(lambda _: CLOCK.spend(self.backward_ms))
        return y


class ZeroUnlessCompiled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if torch.compiler.is_compiling() else 0)


def doubled(layer):
    return Costly(2 * layer.forward_ms, 2 * layer.backward_ms)


def with_own_inputs(batch_size, width):
    return nn.Bilinear(width, width, 2), (torch.randn(batch_size, width), torch.randn(batch_size, width))


def _before_forward(layer, action):
    layer.register_forward_pre_hook(lambda *_: action() and None)
    return layer


def broken(layer):
    raise ValueError(NASTY)


def greedy(layer):
    return _before_forward(layer, lambda: torch.empty(2**60, dtype=torch.uint8))


def fails_later(layer):
    calls = iter(range(3))
    return _before_forward(layer, lambda: next(calls))


def killed(layer):
    """Ends its worker as the kernel does when memory runs out."""
    return _before_forward(layer, lambda: os.kill(os.getpid(), signal.SIGKILL))


def fails_on_rank_one(layer):
    return _before_forward(layer, lambda: 1 / (1 - torch.distributed.get_rank()))


def logged(layer):
    """Notes each case, and stalls at a batch of 4 while the file `stall` is there."""

    def note(module, inputs):
        with Path("batches").open("a") as file:
            print(len(inputs[0]), file=file)
        if len(inputs[0]) == 4 and Path("stall").exists():
            Path("worker").write_text(str(os.getpid()))
            time.sleep(600)

    layer.register_forward_pre_hook(note)
    return layer


def sweep_of(**fields):
    return Sweep(
        SweepConfig.from_data({"device": "cpu", "batch_sizes": [2]} | QUICK | fields, "c.json"), "c.json"
    )


def report_of(*, workers=False, **fields):
    sweep = sweep_of(**fields)
    with sweep.workers() if workers else WorkerPool() as pool:
        cases = [case for group in sweep.groups() for case in sweep.measure(pool, *group)]
    results = SweepResults(
        started_ms=0, key="0" * 32, finished=True, config=sweep.config, machine={"hardware": "A"}, cases=cases
    )
    return BenchmarkReport(results)
