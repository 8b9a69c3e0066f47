"""What it costs a step to be ready for an OOM.

    python benchmarks/oom_readiness.py

In one fit under `MemoryBudget`, one step of each pair is ready and the other is not, in a random order.
"""

import itertools
import logging
import random
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import pytorch_lightning as pl
import torch
from checkpoint_methods import keep_freed_memory
from checkpoint_workloads import Workload, gpt2, llama, narrow_resnet
from memory_budget_host_time import QUIET, Task

import perfkit
from perfkit.memory.oom_recovery import OomRecovery

SETTLING_PAIRS, SECONDS = 8, 20


class Pairs(pl.Callback):
    """Times the steps, and stops the fit after `SECONDS`."""

    def __init__(self) -> None:
        self.seconds: dict[bool, list[float]] = {True: [], False: []}
        orders = (random.Random(pair).sample((True, False), 2) for pair in itertools.count())
        self.turns: Iterator[bool] = itertools.chain.from_iterable(orders)
        self.is_ready = True

    def only_when_ready(self, name: str):
        method = getattr(OomRecovery, name)
        return mock.patch.object(OomRecovery, name, lambda *args: self.is_ready and method(*args))

    def on_train_batch_start(self, *_) -> None:
        self.is_ready, self.began = next(self.turns), time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, *_) -> None:
        self.seconds[self.is_ready].append(time.perf_counter() - self.began)
        trainer.should_stop = sum(self.seconds[True][SETTLING_PAIRS:]) > SECONDS / 2


def report(name: str, work: Workload) -> None:
    pairs = Pairs()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[pairs, perfkit.MemoryBudget()], **QUIET)
    with (
        pairs.only_when_ready("before_batch"),
        pairs.only_when_ready("before_forward"),
        pairs.only_when_ready("before_backward"),
        pairs.only_when_ready("after_step"),
    ):
        trainer.fit(Task(work), torch.utils.data.DataLoader([work.batch] * 10**5, batch_size=None))
    ready, unready = (pairs.seconds[each][SETTLING_PAIRS:] for each in (True, False))
    added = [a - b for a, b in zip(ready, unready, strict=False)]
    step, cost = statistics.median(unready), statistics.median(added)
    low, _, high = statistics.quantiles(added)
    error = 1.57 * (high - low) / len(added) ** 0.5  # 95% for a median, as in a notched box plot
    print(f"{name:<20} {1e3 * step:6.1f} ms  {1e3 * cost:+.2f} ms  {cost / step:+.1%} ± {error / step:.1%}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    keep_freed_memory()
    torch.set_num_threads(1)
    report("Host-bound GPT-2", gpt2(2, width=16, length=16, vocabulary=256))
    report("Host-bound Llama", llama(2, width=16, length=16, vocabulary=256))
    report("Host-bound ResNet", narrow_resnet(2, width=4, pixels=8))
    report("GPT-2, width 128", gpt2(2, width=128, length=64))
    report("GPT-2, width 256", gpt2(2, width=256, length=64))
