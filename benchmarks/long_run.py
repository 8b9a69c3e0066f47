"""Whether perfkit's memory and cost for each step stay flat, with every callback on and MLflow logging.

    python benchmarks/long_run.py                      # target: under 10% and 2 MiB of growth
    python benchmarks/long_run.py --server-down        # the same, and an exit within 10 s
    python benchmarks/long_run.py --simulated-devices  # two devices, so that PlacementTuner has work

The peer is the same step in plain PyTorch, on a copy of the model, run after every tenth batch. The ratio
of their CPU times is free of the machine's drift. Growth is from the third tenth of the run to the last:
before that come planning, the batches that are logged singly, and the filling of the summary's sample.
"""

import argparse
import contextlib
import copy
import gc
import logging
import os
import socket
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytorch_lightning as pl
import torch
from torch import nn

import perfkit
from perfkit.tracking.installed import has_mlflow

WIDTH, ROWS, EPOCH, PEER_EVERY = 16, 128, 500, 10


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Tanh(), nn.GELU()) for _ in range(2))
        self.net = nn.Sequential(*blocks)

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Tenths(pl.Callback):
    def __init__(self, net, batch, steps):
        self.net, self.batch, self.length, self.rows = copy.deepcopy(net), batch, steps // 10, []
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=1e-3)

    def on_train_start(self, *args):
        self.began, self.began_on_the_clock, self.peer_s = time.process_time(), time.perf_counter(), 0.0

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step % PEER_EVERY == 0:
            began = time.process_time()
            self.optimizer.zero_grad()
            self.net(self.batch).square().mean().backward()
            self.optimizer.step()
            self.peer_s += time.process_time() - began
        if trainer.global_step % self.length == 0:
            step_ms = 1000 * (time.process_time() - self.began - self.peer_s) / self.length
            wall_ms = 1000 * (time.perf_counter() - self.began_on_the_clock - self.peer_s) / self.length
            peer_ms = 1000 * self.peer_s * PEER_EVERY / self.length
            gc.collect()
            process = psutil.Process()
            writer = sum(child.memory_info().rss for child in process.children())
            memory = process.memory_info().rss / 2**20, writer / 2**20, sys.getallocatedblocks()
            self.rows.append((trainer.global_step, step_ms, peer_ms, step_ms / peer_ms, *memory, wall_ms))
            self.on_train_start()

    def teardown(self, *args, **kwargs):
        self.ended = time.perf_counter()


def measure(steps, devices, tracking_uri):
    task, batch = Task(), torch.randn(ROWS, WIDTH)
    checkpointing, tuner = perfkit.ActivationCheckpointing(0.8), perfkit.PlacementTuner()
    tenths = Tenths(task.net, batch, steps)
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy=perfkit.PlacementStrategy({"": devices[0]}, devices=devices),
        callbacks=[perfkit.StepProfiler(), checkpointing, tuner, tenths],
        logger=has_mlflow() and perfkit.mlflow_logger("long", tracking_uri=tracking_uri),
        max_steps=steps,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, *(torch.utils.data.DataLoader([batch] * n, batch_size=None) for n in (EPOCH, 2)))
    exit_s = time.perf_counter() - tenths.ended
    assert checkpointing.plan.recompute and (tuner.plan or len(devices) == 1)
    return tenths.rows, exit_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--server-down", action="store_true")
    parser.add_argument("--simulated-devices", action="store_true")
    arguments, devices = parser.parse_args(), ["cpu"]
    if arguments.simulated_devices:
        sys.path.append(str(Path(__file__).absolute().parents[1]))
        from tests.simulated_devices import backend

        backend.install(None)
        devices = ["sim:0", "sim:1"]
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with TemporaryDirectory() as folder, contextlib.chdir(folder), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # It never listens, so each connection is refused.
        uri = f"http://127.0.0.1:{deaf.getsockname()[1]}" if arguments.server_down else None
        rows, exit_s = measure(arguments.steps, devices, uri)

    print(" steps   CPU ms  peer ms  ratio  RSS MiB  writer MiB  Python objects  wall ms")
    for row in rows:
        print("{:6}  {:7.3f}  {:7.3f}  {:5.2f}  {:7.1f}  {:10.1f}  {:14,}  {:7.3f}".format(*row))
    early, late = rows[2], rows[-1]
    print(
        f"From step {early[0]:,} to {late[0]:,}: cost {late[3] / early[3] - 1:+.1%}, "
        f"memory {late[4] - early[4]:+.1f} MiB, objects {late[6] - early[6]:+,}. "
        f"fit returned {exit_s:.1f} s after training."
    )


if __name__ == "__main__":
    main()
