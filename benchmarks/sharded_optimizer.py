"""The least whole peak on 2 DDP ranks and its step time, with the optimizer's state sharded and without.

    python benchmarks/sharded_optimizer.py [--steps 6]

The job is memory_budget.py's bert. The peak is that of live tensor bytes, in the last step.
"""

import argparse
import os
import statistics
import time

import pytorch_lightning as pl
import torch
from checkpoint_methods import keep_freed_memory
from memory_budget_workloads import bert

import perfkit
from perfkit.cli.self_check.processes import run_apart
from perfkit.formats.sizes import MIB
from perfkit.measure.memory import MemoryMeter


class Task(pl.LightningModule):
    def __init__(self, model, may_shard):
        super().__init__()
        self.model, self.may_shard = model, may_shard

    def training_step(self, batch, batch_idx):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
        if not self.may_shard:  # A hook rules sharding out.
            optimizer.register_step_post_hook(lambda *_: None)
        return optimizer


class Measure(pl.Callback):
    def __init__(self):
        self.seconds, self.meter = [], None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.is_last_batch:
            self.meter = MemoryMeter(module, trainer.optimizers, batch)
            self.meter.start()
        self.start = time.perf_counter()

    def on_train_batch_end(self, *_):
        self.seconds.append(time.perf_counter() - self.start)
        if self.meter is not None:
            self.peak_bytes = self.meter.stop().peak_bytes["cpu"]


def on_one_rank(may_shard, steps):
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = bert("cpu")
    torch.manual_seed(int(os.environ["RANK"]))
    loader = torch.utils.data.DataLoader([workload.new_batch() for _ in range(steps)], batch_size=None)
    budget, measure = perfkit.MemoryBudget("min", exact=True), Measure()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    where = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    task = Task(workload.model, may_shard)
    pl.Trainer(max_epochs=1, callbacks=[measure, budget], **quiet, **where).fit(task, loader)
    assert ("shard_optimizer" in budget.plan.techniques) == may_shard
    checksum = sum(weight.double().abs().sum().item() for weight in task.parameters())
    return measure.peak_bytes / MIB, statistics.median(measure.seconds[2:-1]), checksum


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=6, help="at least 4")
    steps = parser.parse_args().steps
    whole, sharded = (run_apart(on_one_rank, each, steps, seconds=600, ranks=2) for each in (False, True))
    print(f"whole state: {whole[0]:.0f} MiB, {whole[1]:.2f} s a step")
    print(f"sharded: {sharded[0] / whole[0]:.2f} (goal 0.85) at {sharded[1] / whole[1]:.2f}x (goal 1.10)")
    print("the weights' checksums", "agree" if whole[2] == sharded[2] else "differ")


if __name__ == "__main__":
    main()
