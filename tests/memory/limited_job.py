"""Trains under a real limit on the process's memory, and prints what happened as JSON."""

import gc
import json
import multiprocessing
import resource

import psutil
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner

from perfkit import ActivationCheckpointing
from tests.support.budgets import QUIET, WIDTH, Task, stack

ROOM = 80 * 2**20


class Sized(Task):
    def __init__(self, batch_size):
        super().__init__(stack(depth=8))
        self.batch_size = batch_size

    def train_dataloader(self):
        return Rows(self.batch_size)


class Rows:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (torch.randn(self.count, WIDTH, WIDTH) for _ in range(3))


def trainer(*callbacks):
    return pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **QUIET)


def trains(batch_size, *callbacks):
    try:
        trainer(*callbacks).fit(Sized(batch_size))
    except RuntimeError as error:
        assert "can't allocate memory" in str(error)
        return False
    return True


def largest(*callbacks):
    return Tuner(trainer(*callbacks)).scale_batch_size(Sized(256), init_val=256, steps_per_trial=2)


def tuned_then_trained(make_callbacks):
    size = largest(*make_callbacks())
    gc.collect()
    return size, trains(size, *make_callbacks())


def under_the_limit(job, *arguments):
    """In a process of its own, so that one job's heap is not the next one's."""

    def limit():
        size = psutil.Process().memory_info().data + ROOM
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))

    with multiprocessing.get_context("fork").Pool(1, limit) as pool:
        return pool.apply(job, arguments)


def with_callback():
    return [ActivationCheckpointing()]


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP hangs in a forked child.
    torch.backends.mkldnn.enabled = False  # Lightning does not know its way of saying that memory ran out.
    trains(8, ActivationCheckpointing(0.5))  # Loads what is loaded lazily.
    size, trained = under_the_limit(tuned_then_trained, with_callback)
    outcome = {"without": under_the_limit(largest), "with": size, "planned trains": trained}
    print(json.dumps(outcome | {"plain trains": under_the_limit(trains, size)}))
