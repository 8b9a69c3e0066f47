"""Faults that users of other tools have reported, where no test of the feature itself meets them."""

import pytest
import torch
from torch import nn

from perfkit import ActivationCheckpointing, StepProfiler
from perfkit.measure import step_clock
from tests.memory.test_real_training import Lora
from tests.support.budgets import ROWS, WIDTH, Task, assert_exact_within, rows, stack, train
from tests.support.profiling import FakeTime, MemoryLogger, fit

pytestmark = pytest.mark.slow


class Averaged(Task):
    """Keeps a moving average by parameter name, which it reads while the plan is in force."""

    def __init__(self):
        super().__init__()
        self.average = {}

    def on_before_backward(self, loss):
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            self.average[name] = (self.average.get(name, 0) + tensor.detach()) / 2

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, checkpoint):
        self.average = checkpoint["average"]


def test_weights_and_an_average_keyed_by_name_load_under_another_plan_or_none():
    """https://github.com/facebookresearch/d2go/pull/578"""
    first = train(Averaged, rows(2), ActivationCheckpointing(0.4))
    first.trainer.save_checkpoint("last.ckpt")
    plain, other = (
        train(Averaged, rows(2), callback, ckpt_path="last.ckpt", max_epochs=2)
        for callback in (None, ActivationCheckpointing(0.7))
    )
    assert 0 < first.callback.plan.share < other.callback.plan.share < 1
    assert first.task.average.keys() == Task().state_dict().keys()
    torch.testing.assert_close(other.task.average, plain.task.average, rtol=0, atol=0)
    Task().load_state_dict(other.task.average, strict=True)


def test_adapters_behind_a_frozen_embedding_get_their_gradients():
    """https://github.com/microsoft/LoRA/issues/120"""

    def make():
        return Task(
            nn.Sequential(nn.Embedding(50, WIDTH).requires_grad_(False), stack(Lora), nn.Linear(WIDTH, 2))
        )

    tokens = list(torch.randint(50, (3, ROWS), generator=torch.Generator().manual_seed(0)))
    planned, _ = assert_exact_within(0.6, make, tokens)
    first, *_, last = planned.states
    assert last["model.1.0.down.weight.grad"].any()
    assert all(
        torch.equal(first[name], last[name]) for name in ("model.0.weight", "model.1.0.block.0.weight")
    )


def test_a_slow_logger_is_not_counted_as_compute(monkeypatch):
    """https://github.com/Lightning-AI/pytorch-lightning/issues/3393"""
    monkeypatch.setattr(step_clock, "time", clock := FakeTime())

    class Slow(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            clock.spend(50)
            super().log_metrics(metrics, step)

    logger = fit(StepProfiler(), logger=Slow(), log_every_n_steps=1).logger
    for part in ("forward", "backward", "optimizer"):
        assert logger.values(f"time/{part}_ms") == [0] * 10
    assert len(logger.values("train_loss")) == 10
