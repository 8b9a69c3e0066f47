"""`MemoryBudget` holds its limit in its dry runs too, on the first batch and on larger ones."""

import math
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

from perfkit import BudgetError, MemoryBudget
from perfkit.memory.mix_search import MixSearch
from tests.support.whole_peak import (
    Activations,
    Forecaster,
    Job,
    Returns,
    Weights,
    Words,
    assert_holds,
    assert_learns_the_same,
    fit,
    unmeasured,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::perfkit.PerfkitWarning")]


class Scores(Job):
    """Its memory goes with the square of the length."""

    def build(self):
        self.projections = nn.ModuleList(nn.Linear(16, 48, bias=False) for _ in range(3))

    def loss(self, x):
        for projection in self.projections:
            q, k, v = projection(F.layer_norm(x, [16])).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
            x = x + ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x.square().mean()

    @staticmethod
    def batch(rows, length):
        return torch.randn(rows, length, 16)


def batches(job, *shapes):
    torch.manual_seed(1)
    return [job.batch(*shape) for shape in shapes]


@pytest.mark.parametrize(
    ("job", "shapes", "share", "technique"),
    [
        (Words, [(4, 16), (8, 196), (4, 20)], 0.25, "tiled_loss"),
        (Words, [(3, 48), (8, 24)], 0.85, "release_gradients"),
        (Scores, [(8, 24), (8, 64), (8, 128)], 0.3, "microbatches"),
        (Scores, [(6, 128), (32, 24), (4, 192)], 0.45, "microbatches"),
        (Forecaster, [(32, 24), (4, 192), (16, 48)], 0.45, "microbatches"),
        (Weights, [(40,), (40,), (264,)], 0.9, "release_gradients"),
        (Returns, [(8, length) for length in (16, 40, 64, 88, 112)], 0.35, "tiled_loss"),
    ],
    ids=[
        "logits",
        "a tied gradient",
        "attention",
        "as many tokens",
        "two rows do not fit",
        "old gradients",
        "a curriculum",
    ],
)
def test_the_dry_runs_of_a_larger_batch_stay_under_the_limit_too(job, shapes, share, technique):
    assert_holds(job, batches(job, *shapes), share, [technique], tolerance=1e-3)


class Pooled(Words):
    """Its largest tensor is only averaged, so a trace, which runs each op twice, needs more than the step."""

    def loss(self, words):
        return self.logits(words).mean(1).square().mean()


@pytest.mark.parametrize(("job", "exact"), [(Words, True), (Pooled, False)])
def test_no_dry_run_passes_the_least_that_a_refusal_names(job, exact):
    make_job, data = partial(job, torch.optim.SGD, dropout=0.0), batches(Words, *[(8, 64)] * 2)
    with pytest.raises(BudgetError) as caught:
        fit(make_job, data, MemoryBudget("8KiB", exact=exact))
    run = fit(make_job, data, MemoryBudget(least := caught.value.least_bytes, exact=exact))
    assert max(run.peaks) <= least
    assert_learns_the_same(run, unmeasured(make_job, data), 0.0 if exact else 1e-4)


class Transposed(Words):
    def loss(self, words):
        return F.cross_entropy(self.logits(words).transpose(1, 2), words)


@pytest.mark.parametrize(("job", "share"), [(Pooled, 0.85), (Transposed, 0.95)])
def test_a_form_whose_trace_would_not_fit_is_not_traced(job, share):
    assert_holds(partial(job, dropout=0.0), batches(Words, *[(8, 64)] * 2), share)


@pytest.fixture
def searches(monkeypatch):
    """It gets an item for each search for a mix."""
    made, choose = [], MixSearch.choose
    monkeypatch.setattr(MixSearch, "choose", lambda *args: made.append(1) or choose(*args))
    return made


def test_wide_and_long_batches_do_not_take_turns_in_forcing_a_search(searches):
    data = batches(Words, *[(32, 16), (1, 256)] * 4)
    plain = fit(Words, data)
    run = fit(Words, data, MemoryBudget(limit := int(0.6 * max(plain.peaks)), exact=True))
    assert max(run.peaks) <= limit and len(searches) <= 3
    assert_learns_the_same(run, plain)


def test_nor_do_sources_and_targets_whose_lengths_take_turns(searches):
    class Translates(Activations):
        def loss(self, pair):
            return self.blocks[2:](pair[1] + self.blocks[:2](pair[0]).mean(1, keepdim=True)).square().mean()

    data = [batches(Activations, (4, a), (4, b)) for a, b in [(128, 32), (32, 128)] * 4]
    run, _ = assert_holds(Translates, data, 1.5, exact=True)
    assert len(searches) <= 4 and "recompute" not in run.plan.techniques


def test_a_hook_that_reads_the_old_gradients_keeps_them_when_the_batch_grows():
    class Norms(pl.Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):
            norms.append(float(nn.utils.clip_grad_norm_(module.parameters(), math.inf)))

    norms, data = [], batches(Activations, (8, 64), (8, 64), (8, 128))
    run, _ = assert_holds(Activations, data, 1.1, exact=True, extra=lambda: [Norms()])
    assert norms[:3] == norms[3:] and norms[2] > 0 and "release_gradients" not in run.plan.techniques


def test_a_contrastive_loss_that_passes_the_limit_is_refused_with_one_that_holds():
    class Contrasts(Activations):
        def loss(self, x):
            embeddings = self.blocks(x).mean(1)
            return F.cross_entropy(embeddings @ embeddings.T, torch.arange(len(x)))

    data = batches(Activations, (512, 8), (512, 8))
    plain = fit(Contrasts, data)
    with pytest.raises(BudgetError, match="needs all the rows at once") as caught:
        fit(Contrasts, data, MemoryBudget(max(plain.peaks) // 5))
    run = fit(Contrasts, data, MemoryBudget(least := caught.value.least_bytes))
    assert max(run.peaks) <= least < max(plain.peaks) // 2
    assert_learns_the_same(run, plain, 1e-3)
