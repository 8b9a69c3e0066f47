"""`MemoryBudget` holds its limit when later batches need techniques that the first did not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from perfkit import MemoryBudget
from perfkit.memory.mix_search import MixSearch
from tests.support.whole_peak import (
    Forecaster,
    Job,
    Returns,
    Weights,
    Words,
    assert_holds,
    assert_learns_the_same,
    fit,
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
        (Scores, [(8, 24), (8, 64), (8, 128)], 0.3, "microbatches"),
        (Scores, [(6, 128), (32, 24), (4, 192)], 0.45, "microbatches"),
        (Forecaster, [(32, 24), (4, 192), (16, 48)], 0.45, "microbatches"),
        (Weights, [(40,), (40,), (264,)], 0.9, "release_gradients"),
        (Returns, [(8, length) for length in (40, 64, 88, 112, 124)], 0.45, "tiled_loss"),
    ],
    ids=["logits", "attention", "as many tokens", "two rows do not fit", "old gradients", "a curriculum"],
)
def test_the_dry_runs_of_a_larger_batch_stay_under_the_limit_too(job, shapes, share, technique):
    assert_holds(job, batches(job, *shapes), share, [technique], tolerance=1e-3)


def test_wide_and_long_batches_do_not_take_turns_in_forcing_a_search(monkeypatch):
    searches, choose = [], MixSearch.choose
    monkeypatch.setattr(MixSearch, "choose", lambda *args: searches.append(1) or choose(*args))
    data = batches(Words, *[(32, 16), (1, 256)] * 4)
    plain = fit(Words, data)
    run = fit(Words, data, MemoryBudget(limit := int(0.6 * max(plain.peaks)), exact=True))
    assert max(run.peaks) <= limit and len(searches) <= 3
    assert_learns_the_same(run, plain)
