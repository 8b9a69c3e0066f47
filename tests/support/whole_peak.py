"""Trains a task with and without `MemoryBudget`, and measures each step's whole peak.

Nothing here names a gradient or runs between backward and the update, since that would rule techniques out.
"""

import warnings
from dataclasses import dataclass, field
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import nn

from perfkit import MemoryBudget
from perfkit.measure.memory import MemoryMeter
from perfkit.memory.mix_search import MixSearch
from tests.support.budgets import QUIET, loader

WORDS = 1500


class Residual(nn.Module):
    def __init__(self, width, hidden, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.GELU(),
            nn.Linear(hidden, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        return x + self.body(x)


class Job(pl.LightningModule):
    """Its subclasses differ in what their peak consists of."""

    def __init__(self, optimizer=torch.optim.AdamW, **options):
        super().__init__()
        self.make_optimizer, self.options = optimizer, options
        self.build()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), batch_size=1)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=1e-2)


class Words(Job):
    """The logits are the largest part. Its head is tied to the embedding."""

    def build(self):
        self.embedding, self.head = nn.Embedding(WORDS, 32), nn.Linear(32, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Residual(32, 128, self.options.get("dropout", 0.1)) for _ in range(3)))
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.1)

    def logits(self, words):
        return self.head(self.blocks(self.embedding(words)))

    def loss(self, words):
        return F.cross_entropy(self.logits(words)[:, :-1].flatten(0, 1), words[:, 1:].flatten())

    @staticmethod
    def batch(rows=4, length=96):
        return torch.randint(WORDS, (rows, length))


class Returns(Words):
    """Its step returns the logits, from a head of its own."""

    def build(self):
        super().build()
        self.head = nn.Linear(32, WORDS)

    def training_step(self, words, batch_idx):
        logits = self.logits(words)
        return {
            "loss": F.cross_entropy(logits.flatten(0, 1), words.flatten()),
            "logits": logits.detach(),
        }


class Weights(Job):
    """Gradients and the optimizer's state are."""

    def build(self):
        self.blocks = nn.Sequential(*(Residual(128, 512, 0.1) for _ in range(6)))

    def loss(self, x):
        return self.blocks(x).square().mean()

    @staticmethod
    def batch(rows=24):
        return torch.randn(rows, 128)


class Activations(Job):
    def build(self):
        self.blocks = nn.Sequential(*(Residual(16, 64, self.options.get("dropout", 0.0)) for _ in range(4)))

    def loss(self, x):
        return self.blocks(x).square().mean()

    @staticmethod
    def batch(rows=8, length=256):
        return torch.randn(rows, length, 16)


class Forecaster(Job):
    """Recompute can drop nothing of an LSTM's."""

    def build(self):
        self.lstm, self.head = nn.LSTM(4, 24, 2, batch_first=True), nn.Linear(24, 4)

    def loss(self, x):
        return F.mse_loss(self.head(self.lstm(x[:, :-1])[0]), x[:, 1:])

    @staticmethod
    def batch(rows=32, length=48):
        return torch.randn(rows, length, 4)


@dataclass(eq=False)
class Peaks(pl.Callback):
    """Each step's whole peak, loss and random state, and the plans that were in force."""

    budget: MemoryBudget | None = None
    measure: bool = True
    peaks: list = field(default_factory=list)
    losses: list = field(default_factory=list)
    draws: list = field(default_factory=list)
    plans: list = field(default_factory=list)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self._meters = [MemoryMeter(module, trainer.optimizers, batch)] if self.measure else []
        assert all(meter.start() for meter in self._meters)

    def on_exception(self, trainer, module, exception):
        for meter in getattr(self, "_meters", ()):
            meter.stop_for_trace()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.measure:
            self.peaks.append(max(self._meters.pop().stop_for_trace().reading().peak_bytes.values()))
        self.losses.append(float(outputs["loss"]) if outputs else None)
        self.draws.append(hash(torch.get_rng_state().numpy().tobytes()))
        if self.budget is not None and not any(self.budget.plan is plan for plan in self.plans):
            self.plans.append(self.budget.plan)

    @property
    def plan(self):
        return self.budget.plan

    @property
    def state(self):
        optimizers = [optimizer.state_dict()["state"] for optimizer in self.trainer.optimizers]
        state = {"weights": dict(self.task.state_dict()), "optimizers": optimizers}
        return apply_to_collection(
            state, torch.Tensor, lambda t: t.to_local() if hasattr(t, "to_local") else t
        )


def batches_of(job, steps=4, **shape):
    torch.manual_seed(1)
    return [job.batch(**shape) for _ in range(steps)]


def fit(
    make_job, batches, budget=None, *, extra=(), ckpt_path=None, validation=None, measure=True, **options
):
    torch.manual_seed(0)
    run = Peaks(budget, measure)
    run.task = make_job()
    options = {**QUIET, "accelerator": "cpu", "max_epochs": 1, **options}
    run.trainer = pl.Trainer(callbacks=[run, *extra, *([budget] if budget else [])], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        run.trainer.fit(run.task, loader(batches), validation and loader(validation), ckpt_path=ckpt_path)
    return run


unmeasured = partial(fit, measure=False)  # The meter takes longer than the step.


def prefer_the_step_in_backward(monkeypatch):
    """Makes it seem the fastest way, whatever times are measured."""
    cost = MixSearch._cost
    monkeypatch.setattr(
        MixSearch, "_cost", lambda self, each: cost(self, each) - 1e3 * each.mix.step_in_backward
    )


def assert_learns_the_same(run, plain, tolerance=0.0):
    """With a tolerance, each tensor may be off by that share of its norm."""
    assert run.draws == plain.draws
    torch.testing.assert_close(run.losses, plain.losses, rtol=tolerance, atol=0)
    ours, theirs = run.state, plain.state
    assert [list(state) for state in ours["optimizers"]] == [list(state) for state in theirs["optimizers"]]
    if not tolerance:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name, weight in theirs["weights"].items():
        assert (ours["weights"][name] - weight).double().norm() <= tolerance * weight.double().norm(), name


def assert_holds(
    make_job, batches, share, uses=(), *, plain=None, exact=False, tolerance=1e-4, extra=tuple, **options
):
    """Every step's peak is within that share of plain training's, by these techniques, with its result."""
    plain = plain or fit(make_job, batches, extra=extra(), **options)
    limit = int(share * max(plain.peaks))
    run = fit(make_job, batches, MemoryBudget(limit, exact=exact), extra=extra(), **options)
    assert set(uses) <= set(run.plan.techniques), run.plan
    assert max(run.peaks) <= limit, (run.peaks, limit, run.plan)
    is_exact = all(plan.exactness == "bit-identical" for plan in run.plans)
    assert is_exact or not exact
    assert_learns_the_same(run, plain, 0.0 if is_exact else tolerance)
    return run, plain
