"""Trains under real limits on the process's memory, and prints what happened as JSON."""

import json
import multiprocessing
import resource
import warnings
import zlib

import psutil
import pytorch_lightning as pl
import torch
from torch import nn

from perfkit import ActivationCheckpointing, BudgetError, MemoryBudget
from perfkit._torch.dispatch import dispatch_modes
from perfkit.core.oom import is_out_of_memory
from perfkit.measure.heap import tensors_mapped_apart
from tests.support.budgets import QUIET, loader
from tests.support.whole_peak import Activations, Residual, Words

MIB = 2**20
UNLIMITED = resource.RLIM_INFINITY


def leave_room(nbytes):
    size = UNLIMITED if nbytes is None else psutil.Process().memory_info().data + nbytes
    resource.setrlimit(resource.RLIMIT_DATA, (size, UNLIMITED))


class Crowded(Activations):
    """Its activations take 100 MiB. For a few steps, only 60 MiB are left."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx in (2, 5):
            leave_room(60 * MIB if batch_idx == 2 else None)

    def loss(self, x):
        self.is_recorded = bool(dispatch_modes())
        return super().loss(x)


class Large(Words):
    """Plain training holds three copies of 64 MiB of logits."""

    def build(self):
        self.embedding, self.blocks, self.head = (
            nn.Embedding(1500, 16),
            Residual(16, 32),
            nn.Linear(16, 2**14),
        )


def train(job, batches, budget=None, room=None):
    torch.manual_seed(0)
    model = job()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[budget()] if budget else [], **QUIET)
    with warnings.catch_warnings(record=True) as said, tensors_mapped_apart(0):
        warnings.simplefilter("always")
        leave_room(room)
        try:
            trainer.fit(model, loader(batches))
        except (RuntimeError, MemoryError, BudgetError) as error:
            assert isinstance(error, BudgetError) or is_out_of_memory(error)
            print(error)
            return None
    return {
        "weights": zlib.crc32(
            torch.cat([weight.detach().flatten() for weight in model.parameters()]).numpy()
        ),
        "recovered": any("runs again" in str(warning.message) for warning in said),
        "is plain": not getattr(model, "is_recorded", False),
    }


def apart(*arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(train, arguments)


def exact_budget():
    return MemoryBudget(exact=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP hangs in a forked child.
    torch.backends.mkldnn.enabled = False
    train(Words, [Words.batch(2, 16)], lambda: MemoryBudget("min"))  # Loads what is loaded lazily.
    batches, words = [Activations.batch(8, 4700)] * 9, [Words.batch(8, 128)] * 2
    survived = apart(Crowded, batches, exact_budget)
    outcome = {
        "plain survives a lowered limit": bool(apart(Crowded, batches)),
        "survives it": bool(survived),
        "has plain training's weights": survived["weights"] == apart(Activations, batches)["weights"],
        "recovered": survived["recovered"],
        "is fast again": survived["is plain"],
        "recompute alone fits the large model": bool(apart(Large, words, ActivationCheckpointing, 80 * MIB)),
        "MemoryBudget fits it": bool(apart(Large, words, MemoryBudget, 80 * MIB)),
    }
    print(json.dumps(outcome))
