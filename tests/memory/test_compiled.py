"""Compiled code stays compiled, and the budget is met or refused."""

import pytest
import pytorch_lightning as pl
import torch
import torch._functorch.config
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from perfkit import ActivationCheckpointing, BudgetError, PerfkitError
from perfkit.recompute import compiler_budget
from tests.support.budgets import (
    ROWS,
    WIDTH,
    Block,
    Task,
    assert_same_training,
    rows,
    stack,
    train,
    unmeasured,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    assert torch._functorch.config.activation_memory_budget == 1


class Counting:
    """A backend that partitions as Inductor does, runs torch's own kernels, and counts its runs."""

    def __init__(self):
        self.runs = 0

    def __call__(self, graph, inputs):
        compiled = aot_eager(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def wide():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))


def one_block(backend):
    model = stack(wide, 6)
    model[2] = Block(*model[2])
    model[2].compile(backend=backend)
    return Task(model)


def every_block(backend):
    return Task(stack(lambda: torch.compile(wide(), backend=backend), 6))


def whole_model(backend):
    return Task(torch.compile(stack(wide, 3), backend=backend))


def lightning_module(backend):
    return torch.compile(Task(stack(wide, 3)), backend=backend)


@pytest.mark.parametrize("make", [one_block, every_block, whole_model, lightning_module])
def test_the_budget_is_met_with_dropout_on(make):
    plain = train(lambda: make(Counting()), rows())
    torch.compiler.reset()
    backend, runs = Counting(), []

    class Watching(pl.Callback):
        def on_train_batch_end(self, *_):
            runs.append(backend.runs)

    planned = train(lambda: make(backend), rows(), ActivationCheckpointing(0.6), extra=[Watching()])
    assert runs == sorted(set(runs)) and runs[0] > 0
    assert max(planned.activations[1:]) <= 0.6 * plain.activations[-1]
    assert (planned.callback.plan.compiler_budget is None) == (make is one_block)
    assert_same_training(planned, plain)


def test_an_impossible_budget_is_refused():
    with pytest.raises(BudgetError):
        unmeasured(lambda: whole_model(Counting()), rows(), ActivationCheckpointing(0.02))


def ones_through_dropout(backend):
    """The gradient of the sum is the output itself, whatever mask was drawn."""
    x = torch.ones(ROWS, WIDTH, requires_grad=True)
    output = torch.compile(lambda x: nn.functional.dropout(nn.functional.dropout(x)), backend=backend)(x)
    output.sum().backward()
    return torch.equal(x.grad, output)


@pytest.mark.parametrize(("backend", "budget"), [("aot_eager", 0.5), ("aot_eager", 0.01), ("inductor", 0.01)])
def test_the_compiler_does_not_redraw_dropout(backend, budget):
    with compiler_budget.compiler_budget(budget):
        assert ones_through_dropout(backend)


def test_a_compiler_that_redraws_anyway_is_refused(monkeypatch):
    monkeypatch.setattr(compiler_budget, "LEAST", 0.0)
    with pytest.raises(PerfkitError, match="draws random numbers again"):
        unmeasured(lambda: whole_model(Counting()), rows(), ActivationCheckpointing("min"))
