"""What a GPU does only once must not pass for the work of every step."""

import time

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger

from perfkit import ActivationCheckpointing, BudgetError, PlacementStrategy, StepProfiler
from perfkit.formats.graph import StepGraph
from perfkit.measure import cold_steps
from perfkit.memory import controller
from tests.support.budgets import Task, assert_same_training, mean_square, rows, train, unmeasured
from tests.support.profiling import MemoryLogger

WORKSPACE = 32 * 2**20  # several times the step's activations
ALLOCATIONS = {
    "outside the dispatcher": lambda batch: torch.UntypedStorage(WORKSPACE),
    "by an op": lambda batch: torch.zeros(WORKSPACE // 4),
    "like the batch": lambda batch: batch.new_empty(WORKSPACE // 4),
}


class WithWorkspaces(Task):
    """As cuBLAS does, it takes one in its first forward and one in its first backward, and keeps them."""

    def __init__(self, allocate=ALLOCATIONS["outside the dispatcher"]):
        super().__init__()
        self.allocate, self.workspaces = allocate, []

    def training_step(self, batch, batch_idx):
        is_first = not self.workspaces
        self.workspaces += [self.allocate(batch)] if is_first else []
        loss = super().training_step(batch, batch_idx)
        if is_first:
            loss.register_hook(lambda _: self.workspaces.append(self.allocate(batch)))
        return loss


@pytest.fixture(scope="module")
def plain():
    return train(Task, rows())


def assert_planned_as_without(planned, plain, budget=0.4):
    assert_same_training(planned, plain)
    assert planned.callback.plan.plain_activation_bytes == pytest.approx(plain.activations[-1], rel=0.03)
    assert 0.8 * budget < planned.activations[-1] / plain.activations[-1] <= budget


@pytest.mark.parametrize("allocate", ALLOCATIONS.values(), ids=ALLOCATIONS)
def test_a_workspace_is_no_activation(allocate, plain):
    assert_planned_as_without(
        train(lambda: WithWorkspaces(allocate), rows(), ActivationCheckpointing(0.4)), plain
    )


def test_a_workspace_counts_against_max_memory(plain):
    limit = max(plain.peaks) - plain.activations[-1] // 2
    with pytest.raises(BudgetError, match=r"workspaces and callbacks \(64\.0 MiB\)") as refusal:
        train(WithWorkspaces, rows(), ActivationCheckpointing(max_memory=limit))
    assert 2 * WORKSPACE < refusal.value.least_bytes < limit + 2 * WORKSPACE
    planned = train(WithWorkspaces, rows(), ActivationCheckpointing(max_memory=limit + 2 * WORKSPACE))
    assert_same_training(planned, plain)
    assert 0.8 * limit < planned.peaks[-1] <= limit  # The meter of a later step does not see them.


def test_an_output_that_each_step_keeps_is_an_activation():
    class Keeping(Task):
        def training_step(self, batch, batch_idx):
            self.kept = batch.repeat(32, 1)
            return super().training_step(batch, batch_idx)

    plan = train(Keeping, rows(), ActivationCheckpointing(0.8)).callback.plan
    assert plan.plain_activation_bytes == pytest.approx(train(Keeping, rows()).activations[-1], rel=0.03)


def test_neither_a_stored_plan_nor_the_profiler_measures_a_workspace(plain):
    plan, logger = train(Task, rows(), ActivationCheckpointing(0.4)).callback.plan, MemoryLogger()
    train(WithWorkspaces, rows(), ActivationCheckpointing(plan=plan), logger=logger, extra=[StepProfiler(1)])
    for key in ("checkpoint/measured_activation_mib", "memory/activation_mib"):
        assert 0 < max(logger.values(key)) * 2**20 < 0.5 * plain.activations[-1]
    assert logger.values("memory/peak_mib")[0] > 64


class SlowToStart(Task):
    """Its first backward pass loads a kernel."""

    def __init__(self):
        super().__init__()
        delays = iter([0.5])
        self.pause = lambda _: time.sleep(next(delays, 0))

    def training_step(self, batch, batch_idx):
        output = self.model(batch)
        loss = output.square().mean()
        output.grad_fn.register_hook(lambda *_: self.pause(None))
        return loss


def slowest_backward_ms(logger):
    return max(op.backward_ms for op in StepGraph.load(f"{logger.log_dir}/plans/graph.json").ops)


def test_the_placement_search_times_a_warm_step():
    train(
        SlowToStart,
        rows(1, 8),
        strategy=PlacementStrategy(),
        logger=(logger := CSVLogger(".")),
        measure=False,
    )
    assert 0 < slowest_backward_ms(logger) < 250


def test_an_accelerators_first_step_is_not_planned_from_but_can_refuse(monkeypatch, plain):
    monkeypatch.setattr(controller, "starts_cold", lambda model: True)
    planned = train(SlowToStart, rows(), ActivationCheckpointing(0.4), logger=(logger := CSVLogger(".")))
    assert_planned_as_without(planned, plain)
    assert planned.plans[0] is None and 0 < slowest_backward_ms(logger) < 250
    task = Task()
    before = [weight.clone() for weight in task.parameters()]
    with pytest.raises(BudgetError):
        train(lambda: task, rows(), ActivationCheckpointing(0.01))
    assert all(map(torch.equal, before, task.parameters()))


class Searching(Task):
    """As under cudnn.benchmark, each new shape tries out kernels, with workspaces that it then frees."""

    def __init__(self):
        super().__init__(loss=self.loss_after_search)
        self.searched = set()

    def loss_after_search(self, model, batch):
        if len(batch) not in self.searched:
            self.searched.add(len(batch))
            torch.UntypedStorage(WORKSPACE)
        return mean_square(model, batch)


@pytest.mark.filterwarnings("error::perfkit.errors.PerfkitWarning")
def test_cudnns_search_is_left_out_for_each_new_shape(monkeypatch):
    monkeypatch.setattr(cold_steps, "cudnn_searches", lambda model: True)
    batches = rows(size=[512] * 3 + [1024] * 4)
    plain, planned = train(Task, batches), train(Searching, batches, ActivationCheckpointing(0.5))
    assert_same_training(planned, plain)
    assert 0.35 < planned.activations[-1] / plain.activations[-1] <= 0.5
    assert planned.callback.plan.plain_activation_bytes <= 1.03 * plain.activations[-1]


def test_shapes_that_never_repeat_get_a_plan_all_the_same(monkeypatch):
    monkeypatch.setattr(cold_steps, "cudnn_searches", lambda model: True)
    assert unmeasured(
        Task, rows(size=range(512, 507, -1)), ActivationCheckpointing(0.5)
    ).callback.plan.recompute
