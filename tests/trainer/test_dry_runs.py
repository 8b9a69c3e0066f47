"""An extra run of the step leaves no trace, or is refused before any weight changes."""

import copy
import itertools

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from perfkit import ActivationCheckpointing, PerfkitError, PlacementStrategy
from perfkit.core.snapshot import snapshot
from tests.support.budgets import WIDTH, Task, assert_same_training, rows, stack, train

FEATURES = {
    "placement": lambda: {"strategy": PlacementStrategy()},
    "verify": lambda: {"callback": ActivationCheckpointing(0.7, verify=True)},
}


class Small(Task):
    def __init__(self):
        super().__init__(stack(depth=3))


class SecondLoader(Small):
    """It shuffles, runs out, begins again, and its batches are written to."""

    def on_train_start(self):
        self.loader = DataLoader(torch.randn(128, WIDTH), 64, shuffle=True)
        self.streams = {"unlabelled": iter(self.loader)}

    def training_step(self, batch, batch_idx):
        for _ in range(3):
            if (extra := next(self.streams["unlabelled"], None)) is None:
                self.streams["unlabelled"] = iter(self.loader)
            else:
                batch = torch.cat([batch, extra.mul_(2)])
        return super().training_step(batch, batch_idx)


class Generators(Small):
    def on_train_start(self):
        self.rng = np.random.default_rng(0)
        self.scales, self.counts = (self.rng.uniform(1, 2) for _ in range(99)), [itertools.count(1)]
        self.own = DataLoader(
            torch.randn(64, WIDTH), 8, shuffle=True, generator=torch.Generator().manual_seed(0)
        )

    def training_step(self, batch, batch_idx):
        batch = torch.cat([batch, next(iter(self.own))]) + self.rng.normal()
        return super().training_step(batch, batch_idx) * next(self.scales) / next(self.counts[0])


class Hooks(Small):
    is_hooked = False

    def training_step(self, batch, batch_idx):
        if not self.is_hooked:
            self.is_hooked, weight = True, self.model[0][0].weight
            weight.register_hook(lambda gradient: gradient + 1e-3)
            weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.neg_() is None or None)
            self.model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
            self.trainer.optimizers[0].register_step_post_hook(
                lambda *_: weight.data.mul_(0.9) is None or None
            )
        return super().training_step(batch, batch_idx)


class Counter(pl.Callback):
    def __init__(self):
        self.calls = 0


class UsesACallback(Small):
    def configure_callbacks(self):
        return Counter()

    def training_step(self, batch, batch_idx):
        counter = next(callback for callback in self.trainer.callbacks if isinstance(callback, Counter))
        counter.calls += 1
        return super().training_step(batch, batch_idx) * counter.calls


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("kind", [SecondLoader, Generators, Hooks, UsesACallback])
def test_training_equals_plain_training(kind, feature):
    batches = rows(4, 256)
    assert_same_training(train(kind, batches, measure=False, **FEATURES[feature]()), train(kind, batches))


@pytest.mark.parametrize("feature", FEATURES)
def test_state_that_cannot_be_reached_is_refused_before_any_update(feature):
    task, counts = Small(), itertools.count(1)
    task.loss = lambda model, batch: model(batch).square().mean() * next(counts)
    before = copy.deepcopy(task.state_dict())
    with pytest.raises(PerfkitError, match="Two dry runs of training_step"):
        train(lambda: task, rows(2, 256), measure=False, **FEATURES[feature]())
    torch.testing.assert_close(task.state_dict(), before, rtol=0, atol=0)


def test_an_iterator_is_itself_again_if_nothing_is_to_be_given_again():
    model = torch.nn.Module()
    model.items = items = iter(range(9))
    snapshot(model).close()
    dropped = snapshot(model)
    assert next(model.items) == 0
    del dropped
    assert model.items is items
    with snapshot(model):
        assert next(model.items) == 1
        with snapshot(model):
            assert next(model.items) == 2
    assert list(model.items) == list(range(1, 9))
