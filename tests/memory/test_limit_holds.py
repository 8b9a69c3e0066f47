"""`max_memory` holds from the first step on, under both callbacks, whatever the step does later."""

import functools
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from perfkit import ActivationCheckpointing, BudgetError, MemoryBudget, PerfkitWarning
from perfkit.measure.heap import peak_resident_bytes
from perfkit.memory import watched_step
from tests.support.whole_peak import (
    Activations,
    Job,
    Residual,
    Returns,
    Weights,
    assert_learns_the_same,
    batches_of,
    fit,
    prefer_the_step_in_backward,
    unmeasured,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::perfkit.PerfkitWarning"),
    pytest.mark.parametrize(
        "budget",
        [lambda size: ActivationCheckpointing(max_memory=size), lambda size: MemoryBudget(size, exact=True)],
        ids=["ActivationCheckpointing", "MemoryBudget"],
    ),
]


class Attends(Job):
    def build(self):
        self.net = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True) for _ in range(3)))

    def loss(self, x):
        return self.net(x).square().mean()


@functools.cache
def plainly(job, steps, **shape):
    """Returns batches and their plain training, which both callbacks are compared with."""
    batches = batches_of(Activations, steps, **shape)
    return batches, fit(job, batches)


def least_of(job, batches, budget, **options):
    with pytest.raises(BudgetError) as caught:
        unmeasured(job, batches, budget("8KiB"), **options)
    return caught.value.least_bytes


@pytest.mark.parametrize("job", [Attends, Activations])
def test_the_least_that_a_refusal_names_holds_from_the_first_step(job, budget):
    def with_sgd():  # It has no state whose absence would leave the first step room.
        return job(torch.optim.SGD)

    batches = batches_of(Activations, 3, rows=16, length=64)
    run = fit(with_sgd, batches, budget(least := least_of(with_sgd, batches, budget)))
    assert 0.95 * least <= max(run.peaks) <= least
    assert_learns_the_same(run, unmeasured(with_sgd, batches))


class Unrolls(Activations):
    def loss(self, x):
        for _ in range(3 if self.options["is_long"](self) else 1):
            x = self.blocks(x)
        return x.square().mean()


@pytest.mark.parametrize("share", [0.5, 0.25], ids=["no recompute before", "recompute before"])
@pytest.mark.parametrize(
    ("job", "first"),
    [
        (functools.partial(Unrolls, is_long=lambda job: job.global_step >= 5), 5),
        (functools.partial(Unrolls, is_long=lambda job: job.trainer.fit_loop.batch_idx % 3 == 2), 2),
    ],
    ids=["from a later step on", "now and then"],
)
def test_a_step_that_grows_unannounced_passes_the_limit_once_with_a_warning(job, first, share, budget):
    batches, plain = plainly(job, 9, rows=4)
    with pytest.warns(PerfkitWarning, match="A step grew") as warned:
        run = fit(job, batches, budget(limit := int(share * max(plain.peaks))))
    assert [step for step, peak in enumerate(run.peaks) if peak > limit] == [first]
    assert sum(warning.category is PerfkitWarning for warning in warned) == 1
    assert_learns_the_same(run, plain)


def test_growth_that_fits_and_begins_on_a_longer_batch_does_not_hide_later_growth(budget):
    class Deepens(Job):
        def build(self):
            self.block = Residual(64, 256)

        def loss(self, x):
            for _ in range((4, 4, 4, 6, 9, 9, 9)[self.global_step]):
                x = self.block(x)
            return x.square().mean()

    batches = [torch.randn(4, 256 + (step >= 3), 64) for step in range(7)]
    limit = int(1.7 * fit(Deepens, batches[:2]).peaks[1])
    with pytest.warns(PerfkitWarning, match="A step grew"):
        run = fit(Deepens, batches, budget(limit))
    assert [step for step, peak in enumerate(run.peaks) if peak > limit] == [4]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of the process as Linux gives it")
def test_far_below_the_limit_only_the_size_of_the_process_is_read_until_that_grows(budget, monkeypatch):
    resident, asked = SimpleNamespace(bytes=0), []

    class Grows(Unrolls):
        def loss(self, x):
            resident.bytes = limit + 1 if self.global_step >= 3 else 0
            return super().loss(x)

    options, batches = {"is_long": lambda job: job.global_step >= 3}, batches_of(Activations, 6, rows=4)
    plain = fit(lambda: Unrolls(**options), batches)
    limit = max(plain.peaks) // 2
    assert 10 * limit < peak_resident_bytes() < psutil.virtual_memory().total
    monkeypatch.setattr(watched_step, "peak_resident_bytes", lambda: resident.bytes)
    monkeypatch.setattr(watched_step.WatchedStep, "_in_use", asked.append)
    with pytest.warns(PerfkitWarning, match="A step grew"):
        run = fit(lambda: Grows(**options), batches, budget(limit))
    assert [step for step, peak in enumerate(run.peaks) if peak > limit] == [3] and not asked
    assert_learns_the_same(run, plain)


class Gan(pl.LightningModule):
    """Every fourth optimizer step of the critic has a gradient penalty, on a part of the batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker, self.critic = Activations().blocks, Activations().blocks

    def training_step(self, real, batch_idx):
        of_maker, of_critic = self.optimizers()
        has_penalty = self.global_step % 8 == 4
        of_maker.zero_grad()
        self.manual_backward(self.critic[0](fake := self.maker(torch.randn_like(real))).mean())
        of_maker.step()
        loss = self.critic(real).mean() - self.critic(fake.detach()).mean()
        if has_penalty:
            some = real[:2].detach().requires_grad_()
            loss = (
                loss
                + torch.autograd.grad(self.critic(some).sum(), some, create_graph=True)[0].square().mean()
            )
        of_critic.zero_grad()
        self.manual_backward(loss)
        of_critic.step()
        return {"loss": loss.detach()}

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.critic)]


def test_a_gradient_penalty_now_and_then_passes_the_limit_once(budget):
    batches, plain = plainly(Gan, 11, rows=4, length=128)
    assert plain.peaks[2] > 1.3 * plain.peaks[1]
    with pytest.warns(PerfkitWarning, match="A step grew"):
        run = fit(Gan, batches, budget(limit := (plain.peaks[1] + plain.peaks[2]) // 2))
    assert [step for step, peak in enumerate(run.peaks) if peak > limit] == [2]
    assert_learns_the_same(run, plain)


def test_an_averaged_copy_of_the_weights_counts(budget):
    def options():
        return {"extra": [pl.callbacks.StochasticWeightAveraging(1e-3, 1, 1)], "max_epochs": 2}

    batches = batches_of(Weights, 2, rows=512)
    plain = fit(Weights, batches, **options())
    copy = sum(weight.nbytes for weight in plain.task.parameters())  # which the meter does not see
    run = fit(Weights, batches, budget(limit := int(0.7 * (max(plain.peaks) + copy))), **options())
    assert 0.9 * limit < max(run.peaks) + copy <= limit
    assert_learns_the_same(run, plain)


def test_a_longer_batch_is_planned_for_before_it_runs(budget):
    batches = [Activations.batch(4, length) for length in (64, 66, 256, 70, 272, 128)]
    plain = fit(Activations, batches)
    run = fit(Activations, batches, budget(limit := max(plain.peaks) // 2))
    assert max(run.peaks) <= limit
    assert_learns_the_same(run, plain)


@pytest.mark.parametrize("first_length", [128, 64], ids=["from the first step", "on a longer batch"])
def test_a_limit_a_few_bytes_under_the_plain_peak_holds(first_length, budget):
    batches = [Activations.batch(4, length) for length in (first_length, 128, 128)]
    plain = fit(Activations, batches)
    run = fit(Activations, batches, budget(limit := max(plain.peaks) - 1))
    assert max(run.peaks) <= limit
    assert_learns_the_same(run, plain)


class SpectralNorm(Weights):
    """Its power iteration runs ops with `out=`, beside others of the same name that a plan drops."""

    def build(self):
        layers = (nn.utils.parametrizations.spectral_norm(nn.Linear(128, 128)) for _ in range(6))
        self.blocks = nn.Sequential(*(nn.Sequential(layer, nn.GELU()) for layer in layers))

    @staticmethod
    def batch():
        return torch.randn(256, 128)


class SparseTable(Job):
    def build(self):
        self.table = nn.Embedding(20_000, 32, sparse=True)
        self.make_optimizer = lambda weights, lr: torch.optim.SparseAdam(list(weights), lr)

    def loss(self, words):
        return self.table(words).tanh().square().mean()

    @staticmethod
    def batch():
        return torch.randint(20_000, (8, 64))


def accumulating_later():
    return {"extra": [pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 2})], "max_epochs": 2}


@pytest.mark.parametrize(
    ("job", "options"),
    [(Returns, dict), (SpectralNorm, dict), (SparseTable, dict), (Weights, accumulating_later)],
)
def test_the_least_holds_and_is_close_to_what_the_steps_take(job, options, budget):
    batches = batches_of(job, 3)
    run = fit(job, batches, budget(least := least_of(job, batches, budget, **options())), **options())
    assert 0.85 * least <= max(run.peaks) <= least
    assert_learns_the_same(run, unmeasured(job, batches, **options()))


class LayerDrop(Activations):
    def build(self):
        self.blocks = nn.Sequential(*(Residual(16, 64, 0.1) for _ in range(8)))

    def loss(self, x):
        for at, block in enumerate(self.blocks):
            x = block(x) if at == 0 or torch.rand(()) > 0.4 else x
        return x.square().mean()

    def on_train_start(self):
        torch.manual_seed(self.options["seed"])


@pytest.mark.parametrize(
    ("job", "steps", "over"),
    [(functools.partial(LayerDrop, seed=5), 9, [1]), (functools.partial(LayerDrop, seed=7), 6, [])],
    ids=["the first step runs few", "the first step runs most"],
)
def test_layers_that_are_dropped_at_random_pass_the_limit_once_at_most(job, steps, over, budget, monkeypatch):
    prefer_the_step_in_backward(monkeypatch)  # It begins at the third step, with a new search.
    batches, plain = plainly(job, steps, rows=4)
    with pytest.warns(PerfkitWarning, match="A step grew") if over else nullcontext():
        run = fit(job, batches, budget(limit := int(0.35 * max(plain.peaks))))
    assert [step for step, peak in enumerate(run.peaks) if peak > limit] == over
    assert_learns_the_same(run, plain)
