"""How long a logged point takes to show in a new SQLite store, while training has every core.

    python benchmarks/mlflow_delay.py  # target: under 10 s, the first point included

The peer is the stock MLFlowLogger. It shows a point at once, since training waits while it imports MLflow,
creates the store and writes. So both are timed from the call of `fit`, each in a new process.
"""

import contextlib
import logging
import multiprocessing
import os
import sqlite3
import tempfile
import time
import warnings

import pytorch_lightning as pl
import torch
from profiler_overhead import LogStepTime, Task
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from perfkit.tracking.store import Store

POINTS, TARGET_S = 5, 10


class Watcher(pl.Callback):
    """Waits for a batch's point, and then for that of the batch at which it showed."""

    def __init__(self, database):
        self.database, self.batch, self.since, self.waits = database, 0, time.monotonic(), []

    def has_shown(self):
        query = "SELECT 1 FROM metrics WHERE key LIKE '%step_ms' AND step >= ?"
        with (
            contextlib.suppress(sqlite3.OperationalError),  # The store has yet to be created.
            contextlib.closing(sqlite3.connect(f"file:{self.database}?mode=ro", uri=True)) as database,
        ):
            return database.execute(query, [self.batch]).fetchone()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.has_shown():
            self.waits.append(time.monotonic() - self.since)
            self.batch, self.since = batch_idx, time.monotonic()
            trainer.should_stop = len(self.waits) == POINTS


def measure(side):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    task, batch = Task(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))), torch.randn(512, 1024)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store = Store.chosen()
        watcher = Watcher(store.database)
        if side == "perfkit":
            logger, timer = perfkit.mlflow_logger("delay"), perfkit.StepProfiler()
        else:
            logger, timer = pl.loggers.MLFlowLogger("delay", tracking_uri=store.uri), LogStepTime()
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        options = {"logger": logger, "callbacks": [timer, watcher], "log_every_n_steps": 1}
        pl.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(
            task, DataLoader([batch] * 10_000, batch_size=None)
        )
    first, *later = watcher.waits
    verdict = "" if max(watcher.waits) < TARGET_S else f" (over {TARGET_S} s)"
    print(
        f"{side}: the first point showed after {first:.1f} s, later ones within {max(later):.1f} s{verdict}"
    )


def main():
    for side in ("perfkit", "stock"):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=[side])
        process.start()
        process.join()


if __name__ == "__main__":
    main()
