"""Training code that is rare but valid, and steps that change while their batches do not."""

import collections
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from perfkit import ActivationCheckpointing, PerfkitError
from perfkit.errors import PerfkitWarning
from tests.support.budgets import (
    QUIET,
    WIDTH,
    Task,
    assert_exact_within,
    assert_same_training,
    mean_square,
    rows,
    stack,
    train,
    unmeasured,
)

pytestmark = pytest.mark.slow


class CountingSgd(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0].setdefault("calls", torch.zeros(())).add_(1)
        self.param_groups[0]["lr"] = 0.1 / self.param_groups[0]["calls"].item()
        return super().step(closure)


@pytest.mark.parametrize("kind", [CountingSgd, torch.optim.Adam])
def test_sizing_the_optimizer_never_steps_it(kind):
    class Own(Task):
        def configure_optimizers(self):
            return kind(self.parameters())

    steps = []
    plain = unmeasured(Own, rows())
    with register_optimizer_step_post_hook(lambda optimizer, *_: steps.append(optimizer)):
        planned = unmeasured(Own, rows(), ActivationCheckpointing())
    assert_same_training(planned, plain)
    assert set(steps) == set(planned.trainer.optimizers)


class Bank:
    def __init__(self):
        self.centre, self.numpy, self.python = torch.zeros(()), np.random.default_rng(0), random.Random(0)


class Remembering(Task):
    def __init__(self):
        super().__init__(torch.jit.script(nn.Sequential(nn.BatchNorm1d(WIDTH))))
        self.bank, self.rest = Bank(), stack()

    def training_step(self, batch, batch_idx):
        self.bank.centre += self.bank.numpy.random() + self.bank.python.random()
        return mean_square(self.rest, self.model(batch.pop("rows")) + self.bank.centre)


def test_verify_restores_helper_objects_scripted_modules_and_the_batch():
    plain, planned = (
        unmeasured(Remembering, [collections.UserDict(rows=batch) for batch in rows(2)], callback)
        for callback in (None, ActivationCheckpointing(0.6, verify=True))
    )
    assert_same_training(planned, plain)


def test_verify_refuses_a_step_that_it_cannot_undo():
    with pytest.raises(PerfkitError, match="lazy layers"):
        unmeasured(lambda: Task(nn.LazyLinear(4)), rows(1), ActivationCheckpointing(verify=True))


def with_functional_gradient(model, x):
    y = model(x)
    return y.square().mean() + torch.func.grad(lambda z: z.sin().sum())(y[:4]).mean()


def with_batched_gradients(model, x):
    y = model[0](x) * torch.randn_like(x)
    (slopes,) = torch.autograd.grad(y.sin().sum(0), y, torch.eye(WIDTH)[:1], True, is_grads_batched=True)
    return model[1:](y).square().mean() * slopes.norm()


def with_a_sampling_grid(model, x):
    y = model(x)
    return (
        y.float().square().mean() + F.affine_grid(y[:2, :3].float()[None], [1, 1, 5, 5], False).square().sum()
    )


@pytest.mark.parametrize("loss", [with_functional_gradient, with_batched_gradients, with_a_sampling_grid])
def test_losses(loss):
    precision = "bf16-mixed" if loss is with_a_sampling_grid else "32-true"
    assert_exact_within(0.7, lambda: Task(loss=loss), rows(3), precision=precision)


def test_an_op_that_a_mode_changes_may_set_in_late():
    class Late(Task):
        def training_step(self, batch, batch_idx):
            return mean_square(self.model, batch) * (
                torch.linalg.svdvals(batch[:64]).prod() if batch_idx > 2 else 1
            )

    assert_exact_within(0.6, Late, rows(5))


def test_a_profiler_inside_the_step():
    def loss(model, x):
        with torch.profiler.profile():
            return mean_square(model, x)

    with pytest.warns(PerfkitWarning, match="estimates memory"):
        planned = train(lambda: Task(loss=loss), rows(3), ActivationCheckpointing(0.6), measure=False)
    assert_same_training(planned, train(Task, rows(3)))


class GrowsUnseen(Task):
    def training_step(self, batch, batch_idx):
        return mean_square(self.model, batch.repeat(1 if batch_idx < 3 else 2, 1))


@pytest.mark.parametrize("room", [0.8, 1.2])
def test_growth_that_the_batch_does_not_show_is_caught(room):
    plain = train(GrowsUnseen, rows(7))
    limit = plain.peaks[1] + int((room - 1) * plain.activations[1])
    planned = train(GrowsUnseen, rows(7), ActivationCheckpointing(max_memory=limit))
    assert_same_training(planned, plain)
    assert max(planned.peaks[5:]) <= limit


class Freezing(pl.Callback):
    def __init__(self, is_frozen):
        self.is_frozen = is_frozen

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.model[:4].requires_grad_(not self.is_frozen(trainer))


def test_alternating_frozen_layers_are_planned_once_each():
    planned, _ = assert_exact_within(0.6, batches=rows(8), extra=[Freezing(lambda t: t.global_step % 2)])
    assert len(planned.plans) == 2


def test_a_resumed_plan_that_no_longer_fits_is_replaced():
    options = {"extra": [Freezing(lambda trainer: trainer.current_epoch == 0)]}
    train(Task, rows(), ActivationCheckpointing(0.6), **options).trainer.save_checkpoint("last.ckpt")
    resumed = train(
        Task, rows(), ActivationCheckpointing(0.6), ckpt_path="last.ckpt", max_epochs=2, **options
    )
    assert max(resumed.activations[1:]) <= 0.6 * train(Task, rows(1)).activations[0]


def test_the_tuner_works_under_a_share():
    class Tunable(Task):
        batch_size, lr = 2, 0.1

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(70, WIDTH), batch_size=self.batch_size)

    def tuner():
        return Tuner(pl.Trainer(accelerator="cpu", callbacks=[ActivationCheckpointing(0.3)], **QUIET))

    plain = Tuner(pl.Trainer(accelerator="cpu", **QUIET))
    sizes = [
        it.scale_batch_size(Tunable(stack(depth=2)), max_trials=3, steps_per_trial=1)
        for it in (tuner(), plain)
    ]
    assert sizes[0] == sizes[1] >= 8
    assert len(tuner().lr_find(Tunable(stack(depth=2)), num_training=4, update_attr=False).results["lr"]) == 4
