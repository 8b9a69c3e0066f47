"""On two ranks, each strategy trains plainly and under a budget."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LearningRateFinder, ModelCheckpoint
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from perfkit import ActivationCheckpointing, MemoryBudget, PerfkitError
from perfkit.core.collector import without_collecting
from tests.support.budgets import Task, assert_same_training, loader, rows, stack, train
from tests.support.ooms import Failing, failing
from tests.support.pictures import assert_draws_what_it_saves
from tests.support.whole_peak import (
    WORDS,
    Activations,
    Forecaster,
    Weights,
    Words,
    assert_learns_the_same,
    batches_of,
    fit,
    unmeasured,
)


class Collective(Task):
    """Calls a block twice, and sums a dropped value over the ranks in the middle of the step."""

    def training_step(self, batch, batch_idx):
        x = self.model[:4](self.model[0](batch * (1 + self.global_rank)))
        shared = x.detach().tanh()
        dist.all_reduce(shared)
        return self.model[4:](x * shared).square().mean()


class Sharded(Task):
    def __init__(self):
        super().__init__(stack(lambda: stack(depth=3), depth=4))

    def configure_model(self):
        for unit in (*self.model, self.model):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return super().training_step(batch * (1 + self.global_rank), batch_idx)


class Sharding(ModelParallelStrategy):
    def __init__(self):
        super().__init__(data_parallel_size=2, tensor_parallel_size=1)


CASES = {
    "ddp": (Collective, DDPStrategy),
    "ddp finding unused parameters": (Collective, lambda: DDPStrategy(find_unused_parameters=True)),
    "fsdp2": (Sharded, Sharding),
}


class ShardedWords(Words):
    def configure_model(self):
        for unit in (*self.blocks, self.output):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def build(self):
        super().build()
        self.embedding.requires_grad_(False)
        self.head, self.output = None, nn.Sequential(nn.LayerNorm(32), nn.Linear(32, WORDS))

    def logits(self, words):
        return self.output(self.blocks(self.embedding(words)))


class FailsOnOneRank(Failing, Activations):
    def loss(self, x):
        hidden = self.blocks[:2](x)
        return self.blocks[2:](self.may_fail(hidden) if self.global_rank else hidden).square().mean()


def _own(job, steps=4, **shape):
    """Returns batches that differ among the ranks."""
    return [batch.roll(int(os.environ["RANK"]), 1) for batch in batches_of(job, steps, **shape)]


def ddp(**options):
    ranks = int(os.environ["WORLD_SIZE"])
    return {"strategy": DDPStrategy(**options), "devices": ranks, "use_distributed_sampler": False}


def memory_budget_cases():
    def sharding():
        return {**ddp(), "strategy": Sharding()}

    clipped = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    cases = [
        (Words, 0.4, "tiled_loss", ddp, {}),
        (Forecaster, 0.5, "microbatches", ddp, clipped),
        (ShardedWords, 0.7, "tiled_loss", sharding, {}),
    ]
    for job, share, technique, strategy, options in cases:
        plain = fit(job, _own(job), **strategy(), **options)
        run = fit(
            job, _own(job), MemoryBudget(limit := int(share * max(plain.peaks))), **strategy(), **options
        )
        assert technique in run.plan.techniques and max(run.peaks) <= limit, (run.peaks, limit, run.plan)
        assert_learns_the_same(run, plain, 0.0 if run.plan.exactness == "bit-identical" else 1e-4)
    batches = _own(Activations, 24, rows=2)
    for options in ({}, clipped):
        # With small buckets, some have been reduced by the time that backward fails.
        plain = unmeasured(FailsOnOneRank, batches, **ddp(bucket_cap_mb=0.001), **options)
        # Each failure comes once the faster plan is back, so that there is a leaner one.
        job = failing(FailsOnOneRank, {2: ["forward"], 11: ["backward"], 22: ["backward"]})
        run = unmeasured(job, batches, MemoryBudget(), **ddp(bucket_cap_mb=0.001), **options)
        assert len(job.failures) == 3 * (1 - dist.get_rank())
        assert_learns_the_same(run, plain)
    sharded_optimizer()
    optimizers_that_come_and_go()
    where_nothing_may_be_sharded_or_tried()
    return len(cases) + 3


class Scheduled(Weights):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}
        ]


@without_collecting()  # A refusal that was caught must not hold the first step's gradients.
def sharded_optimizer():
    """DDP's own weights and checkpoint, with half the state on each rank."""

    def saving(name):
        return {
            "extra": [ModelCheckpoint(".", name)],
            "enable_checkpointing": True,
            "gradient_clip_val": 0.01,
        }

    def saved(name):
        return torch.load(f"{name}.ckpt", weights_only=False)["optimizer_states"]

    batches = _own(Weights, 3)
    plain = fit(Scheduled, batches, **ddp(), **saving("plain"))
    limit = int(0.87 * max(plain.peaks))
    run = fit(Scheduled, batches, MemoryBudget(limit), **ddp(), **saving("sharded"))
    assert "shard_optimizer" in run.plan.techniques and max(run.peaks) <= limit, (
        run.peaks,
        plain.peaks,
        run.plan,
    )
    assert_learns_the_same(run, plain)
    assert_draws_what_it_saves(run.plan, "shard_optimizer")
    (ours,), (theirs,) = saved("sharded"), saved("plain")
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert ours["param_groups"] == theirs["param_groups"] and list(ours["state"]) == list(theirs["state"])
    assert max(resumed_from_shards(limit).peaks) <= limit


class KeepsItsOptimizers(Weights):
    """It changes between two at each batch, and uses them again in a later fit."""

    optimizers_made, fails_at = None, None

    def configure_optimizers(self):
        make = super().configure_optimizers
        self.optimizers_made = self.optimizers_made or [make(), make()]
        return self.optimizers_made[0]

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == self.fails_at:
            raise ValueError("It was meant to fail.")
        self.trainer.strategy.optimizers = [self.optimizers_made[batch_idx % 2]]


def optimizers_that_come_and_go():
    batches, runs = _own(Weights, 4), []
    for budget in (MemoryBudget("min", exact=True), None):
        runs.append(run := unmeasured(KeepsItsOptimizers, batches, budget, **ddp()))
        run.trainer.save_checkpoint("last.ckpt")
        unmeasured(lambda: runs[-1].task, batches, **ddp())
    assert "shard_optimizer" in runs[0].plan.techniques
    assert_learns_the_same(*runs)

    task = KeepsItsOptimizers()
    task.fails_at = 1
    with pytest.raises(ValueError, match="meant to fail"):
        unmeasured(lambda: task, batches, MemoryBudget("min", exact=True), **ddp())
    with pytest.raises(PerfkitError, match="only one rank's share"):
        unmeasured(lambda: task, batches, **ddp())
    task.fails_at, task.optimizers_made = None, None
    task.trainer.callbacks.append(MemoryBudget("min", exact=True))
    task.trainer.fit(task, loader(batches))

    def with_a_search(budget):
        return unmeasured(
            Tuned,
            batches,
            budget,
            extra=[LearningRateFinder(num_training_steps=4, update_attr=False)],
            **ddp(),
        )

    assert_learns_the_same(with_a_search(MemoryBudget("min", exact=True)), with_a_search(None))


class Tuned(Weights):
    lr = 1e-2


class Overflows(Weights):
    def on_train_start(self):
        self.blocks[0].body[1].bias.register_hook(lambda g: g * (torch.inf if self.global_step == 1 else 1))


def where_nothing_may_be_sharded_or_tried():
    def scaled():
        return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16.0))], **ddp()}

    cases = [
        (partial(Overflows, partial(torch.optim.Adam, fused=True)), _own(Weights, 3), scaled),
        (Activations, _own(Activations), partial(ddp, static_graph=True)),
    ]
    for job, batches, options in cases:
        run = unmeasured(job, batches, MemoryBudget("min", exact=True), **options())
        assert "recompute" in run.plan.techniques or "release_gradients" in run.plan.techniques
        assert_learns_the_same(run, unmeasured(job, batches, **options()))


def resumed_from_shards(limit, ranks=ddp):
    """It goes on from the checkpoint of `sharded_optimizer` as plain training does from its own."""
    batches = _own(Weights, 3) if "RANK" in os.environ else batches_of(Weights, 3)
    again = {"max_epochs": 2, "gradient_clip_val": 0.01}
    resumed = fit(
        Scheduled, batches, MemoryBudget(limit, exact=True), **ranks(), ckpt_path="sharded.ckpt", **again
    )
    assert_learns_the_same(
        resumed, unmeasured(Scheduled, batches, **ranks(), ckpt_path="plain.ckpt", **again)
    )
    return resumed


def techniques_after_resuming():
    return resumed_from_shards("min").plan.techniques


def exact_cases():
    for name, (make, strategy) in CASES.items():
        plain, planned = (
            train(make, rows(5), callback, strategy=strategy(), devices=2, use_distributed_sampler=False)
            for callback in (None, ActivationCheckpointing(0.5))
        )
        assert_same_training(planned, plain)
        assert planned.callback.plan.plain_activation_bytes == pytest.approx(plain.activations[-1], rel=0.003)
        assert max(planned.activations[2:]) <= 0.5 * max(plain.activations), (
            planned.activations,
            plain.activations,
        )
        assert not torch.equal(
            *(state["model.0.0.weight" if "ddp" in name else "loss"] for state in plain.states[:2])
        )
    return len(CASES)


def all_cases():
    return exact_cases() + memory_budget_cases()
