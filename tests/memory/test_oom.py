"""A step that runs out of memory is undone, and its batch runs again under a leaner plan."""

import gc
import json
import sys
import warnings
import weakref
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfkit import ActivationCheckpointing, BudgetError, MemoryBudget, PerfkitError, PerfkitWarning
from perfkit._torch.autograd import in_backward
from perfkit.recompute.values import Recipe
from tests.support.forked import forked_python
from tests.support.ooms import Failing, failing
from tests.support.whole_peak import (
    Activations,
    Forecaster,
    Weights,
    assert_learns_the_same,
    batches_of,
    fit,
    unmeasured,
)

pytestmark = pytest.mark.slow

BUDGETS = pytest.mark.parametrize("budget", [ActivationCheckpointing, partial(MemoryBudget, exact=True)])


class Stateful(Failing, Activations):
    """It has each kind of state that a second run could count twice."""

    def build(self):
        super().build()
        self.norm, self.mean, self.seen, self.hooked = nn.BatchNorm1d(64), torchmetrics.MeanMetric(), [], 0
        self.register_buffer("queue", torch.zeros(2**15))

    def training_step(self, batch, batch_idx):
        x = batch.pop("x").mul_(2)
        self.seen.append(batch_idx)
        self.mean(x.mean())
        self.queue[batch_idx] += 1
        self.log("early", x.mean(), on_epoch=True, reduce_fx="sum", batch_size=1)
        hidden = self.blocks[:2](nn.functional.dropout(self.norm(x), 0.1))
        loss = self.blocks[2:](self.may_fail(hidden)).square().mean()
        self.log("late", loss, on_epoch=True, reduce_fx="sum", batch_size=1)
        return loss

    def on_before_backward(self, loss):
        self.hooked += 1


class Stateless(Failing, Activations):
    def loss(self, x):
        return self.blocks[2:](self.may_fail(self.blocks[:2](x))).square().mean()


def batches(steps=5):
    return [{"x": batch} for batch in batches_of(Activations, steps, length=64)]


def recovered(job, make_batches, budget, measure=False, **options):
    with pytest.warns(PerfkitWarning, match="ran out of memory in .*, so its batch runs again"):
        run = fit(job, make_batches(), budget, measure=measure, **options)
    assert not run.task.failures
    return run


@BUDGETS
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_result_is_plain_trainings_and_the_next_step_is_leaner(where, accumulate, budget):
    options = {"accumulate_grad_batches": accumulate}
    run = recovered(failing(Stateful, {3: [where]}), batches, budget(), **options, measure=True)
    plain = fit(Stateful, batches(), **options)
    assert_learns_the_same(run, plain)
    assert run.task.seen == [0, 1, 2, 3, 4] and run.task.hooked == 5 and run.task.mean.update_count == 5
    torch.testing.assert_close(run.trainer.callback_metrics, plain.trainer.callback_metrics, rtol=0, atol=0)
    assert run.peaks[4] < 0.8 * run.peaks[2]


def test_the_first_step_and_a_gradient_scaler():
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}

    job, batches = failing(Stateless, {0: ["forward"], 2: ["backward"]}), partial(batches_of, Activations)
    run = recovered(job, batches, ActivationCheckpointing(), **options())
    assert_learns_the_same(run, unmeasured(Stateless, batches(), **options()))


@BUDGETS
def test_the_faster_plan_comes_back_and_the_failed_step_is_freed(budget):
    class Tracked(Stateful):
        def may_fail(self, hidden):
            made.append(weakref.ref(hidden.untyped_storage()))
            return super().may_fail(hidden)

        def on_train_batch_end(self, *_):
            assert all(ref() is None for ref in made)

    made = []
    gc.disable()
    try:
        run = recovered(failing(Tracked, {2: ["backward"]}), partial(batches, 9), budget(), measure=True)
    finally:
        gc.enable()
    assert max(run.peaks[3:7]) < 0.8 * run.peaks[1] and run.peaks[8] == pytest.approx(run.peaks[1], rel=0.02)


class Recurrent(Failing, Forecaster):
    def loss(self, x):
        return nn.functional.mse_loss(self.head(self.may_fail(self.lstm(x[:, :-1])[0])), x[:, 1:])


def test_where_recompute_cannot_help_another_mix_does():
    job = failing(Recurrent, {1: ["forward"] * 20}, min_rows=32)
    with pytest.warns(PerfkitWarning, match="runs again"):
        run = fit(job, batches_of(Forecaster), MemoryBudget())
    assert "microbatches" in run.plan.techniques and run.peaks[-1] < 0.55 * run.peaks[0]
    assert_learns_the_same(run, unmeasured(Recurrent, batches_of(Forecaster)), 1e-4)


@BUDGETS
def test_where_no_plan_is_leaner_the_run_ends_by_name(budget):
    with (
        pytest.warns(PerfkitWarning),
        pytest.raises(BudgetError, match=r"no plan needs less.*smaller batch") as caught,
    ):
        unmeasured(failing(Stateful, {2: ["forward"] * 20}), batches(), budget())
    assert isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.parametrize(
    "arguments", [{"budget": 0.5}, {"max_memory": "1.2MiB"}], ids=["real step", "dry run"]
)
def test_a_replay_that_differs_never_reaches_the_optimizer(arguments, monkeypatch):
    def flaky(recipe, *args):
        result = run_recipe(recipe, *args)
        return result + 1 if in_backward() and "gelu" in str(recipe.func) else result

    run_recipe, batches = Recipe.run, batches_of(Activations, rows=4, length=128)
    plain = fit(Activations, batches)
    monkeypatch.setattr(Recipe, "run", flaky)
    with warnings.catch_warnings(action="ignore"):
        run = fit(Activations, batches, ActivationCheckpointing(**arguments))
    assert_learns_the_same(run, plain)
    assert run.plan.recompute and max(run.peaks[1:]) < 0.9 * max(plain.peaks)


class Manual(Stateful):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.fail_if_due("after the update")
        return {"loss": loss.detach()}


def test_manual_optimization_runs_again_until_it_has_stepped():
    run = recovered(failing(Manual, {2: ["forward"], 3: ["backward"]}), batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(Manual, batches()))
    with pytest.raises(BudgetError, match="some weights have been updated already"):
        fit(failing(Manual, {2: ["after the update"]}), batches(), ActivationCheckpointing())


def _toggle_mode(job):
    job.blocks[0].train(not job.blocks[0].training)


def _toggle_training(job):
    (weight := job.blocks[0].body[1].weight).requires_grad_(not weight.requires_grad)


def _anneal(job):
    job.blocks[0].body[4].p *= 0.5


def _add_hooks(job):
    job.blocks[0].register_forward_hook(lambda module, args, output: output * 0.9)
    job.blocks[0].body[1].bias.register_hook(lambda gradient: gradient + 0.01)
    job.blocks[0].body[1].weight.register_hook([].append)  # a built-in method, which belongs to no module


def _swap_hook(job):
    output = job.blocks[0](torch.ones(16))
    if hasattr(job, "handle"):
        job.handle.remove()
    job.handle = job.blocks[0].register_forward_hook(partial(lambda by, *a: a[2] + by, output.mean().item()))


def _advance_schedule(job):
    job.lr_schedulers().step()


class Steers(Stateless):
    def training_step(self, batch, batch_idx):
        self.options["change"](self)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]
        return [optimizer], [torch.optim.lr_scheduler.ChainedScheduler(schedulers)]


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")
@pytest.mark.parametrize(
    "change", [_toggle_mode, _toggle_training, _anneal, _add_hooks, _swap_hook, _advance_schedule]
)
def test_what_the_step_changes_in_torchs_own_objects_is_changed_once(change):
    def job(kind):
        return partial(kind, change=change, dropout=0.2)

    batches = partial(batches_of, Activations, 5, length=32)
    run = recovered(job(failing(Steers, {2: ["backward"]})), batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(job(Steers), batches()))


def _reshape_buffer(job):
    job.count.data = job.count.data.expand(3).clone()


def _narrow_buffer(job):
    job.count.data = job.count.data[0].clone()


def _widen_dtype(job):
    job.count.data = job.count.data.double() + 1e-12


def _replace_buffer(job):
    job.count = job.count + 1


class Counts(Stateless):
    """Each step writes a buffer. A hook changes something once, just before the step that fails."""

    def build(self):
        super().build()
        self.register_buffer("count", torch.zeros(1))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.options["change"](self)

    def loss(self, x):
        return self.count.add_(0.1).sum().item() * super().loss(x)


@pytest.mark.parametrize(
    "change", [_reshape_buffer, _narrow_buffer, _widen_dtype, _replace_buffer, _add_hooks]
)
def test_what_changed_between_steps_stands(change):
    batches = partial(batches_of, Activations, 4, length=32)
    job = partial(failing(Counts, {2: ["backward"]}), change=change)
    run = recovered(job, batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(partial(Counts, change=change), batches()))


def test_a_large_buffer_that_the_step_has_replaced_is_freed_before_the_update():
    class Queues(Stateless):
        def build(self):
            super().build()
            self.register_buffer("queue", torch.zeros(2**15))

        def loss(self, x):
            old.append(weakref.ref(self.queue))
            self.queue = self.queue + 1
            return super().loss(x)

        def on_before_optimizer_step(self, optimizer):
            held.append(old[-1]() is not None)

    old, held = [], []
    unmeasured(Queues, batches_of(Activations, 3, length=32), ActivationCheckpointing())
    assert held == [False] * 3


OUTSIDE = []


class Grows(Stateless):
    """It gains a layer at batch 1, and trains a tensor that no module holds."""

    def build(self):
        super().build()
        OUTSIDE[:] = [torch.ones(16, requires_grad=True)]

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.blocks.append(layer := nn.Sequential(nn.BatchNorm1d(32), nn.Linear(16, 16)))
            self.trainer.optimizers[0].add_param_group({"params": list(layer.parameters())})

    def loss(self, x):
        return (self.blocks[2:](self.may_fail(self.blocks[:2](x))) * OUTSIDE[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([*self.parameters(), *OUTSIDE], lr=1e-2)


@BUDGETS
@pytest.mark.parametrize("accumulate", [1, 2])
def test_new_layers_and_weights_outside_the_module_get_each_gradient_once(accumulate, budget):
    batches, options = partial(batches_of, Activations, 6, length=32), {"accumulate_grad_batches": accumulate}
    run = recovered(failing(Grows, {3: ["backward"]}), batches, budget(), **options)
    assert_learns_the_same(run, unmeasured(Grows, batches(), **options))


def test_a_batch_that_cannot_fit_is_reported_after_an_oom_too():
    data = [Activations.batch(4, length) for length in (32, 32, 32, 512)]
    with pytest.raises(BudgetError) as caught:
        fit(Stateless, data, MemoryBudget("8KiB", exact=True))
    budget = MemoryBudget(caught.value.least_bytes, exact=True)
    with pytest.warns(PerfkitWarning) as warned:
        run = fit(failing(Stateless, {1: ["forward"]}), data, budget)
    assert any("the plan that needs the least memory" in str(each.message) for each in warned)
    assert_learns_the_same(run, unmeasured(Stateless, data))


def test_a_reentrant_checkpoint_runs_again_whole_or_not_at_all():
    class Reentrant(Stateless):
        def loss(self, x):
            hidden = checkpoint(self.blocks[0], x.requires_grad_(), use_reentrant=True)
            return self.blocks[1:](self.may_fail(hidden)).square().mean()

    batches = partial(batches_of, Activations, length=32)
    run = recovered(failing(Reentrant, {3: ["backward"]}), batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(Reentrant, batches()))
    with pytest.raises(BudgetError, match="use_reentrant=False"):
        fit(
            failing(Reentrant, {3: ["backward"]}),
            batches(),
            ActivationCheckpointing(),
            accumulate_grad_batches=2,
        )


def test_a_custom_function_whose_backward_is_no_python_function():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(partial(lambda factor, ctx, gradient: gradient * factor, 2))

    class Job(Stateless):
        def loss(self, x):
            return Scaled.apply(super().loss(x))

    batches = partial(batches_of, Activations, length=32)
    run = recovered(failing(Job, {3: ["backward"]}), batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(Job, batches()))


def test_a_step_that_writes_weights_is_not_run_twice():
    class Averages(Stateful):
        def training_step(self, batch, batch_idx):
            for weight in self.norm.parameters():
                weight.data.mul_(0.99)
            return super().training_step(batch, batch_idx)

    with pytest.raises(BudgetError, match="the step has changed weights"):
        unmeasured(failing(Averages, {2: ["forward"]}), batches(), ActivationCheckpointing())


class Quantiser(nn.Module):
    """It moves a large codebook at each step, in a way that no version counter shows."""

    def __init__(self, write, is_weight):
        super().__init__()
        self.write, codes = write, torch.ones(512, 64)
        self.codes = nn.Parameter(codes, requires_grad=False) if is_weight else nn.Buffer(codes)

    def forward(self, x):
        self.write(self.codes)
        return x + self.codes.data[0, 0]


class Quantises(Stateless):
    def build(self):
        super().build()
        self.blocks.insert(0, Quantiser(**self.options))


RAW_WRITES = {
    "data": lambda codes: codes.data.mul_(0.9),
    "new data": lambda codes: setattr(codes, "data", codes * 0.9),
    "numpy": lambda codes: codes.numpy().__imul__(0.9),
}


@pytest.mark.parametrize("how", RAW_WRITES)
def test_a_write_that_leaves_the_version_alone_is_undone_or_ends_the_run(how):
    def job(kind=Quantises, is_weight=False):
        return partial(kind, write=RAW_WRITES[how], is_weight=is_weight)

    batches = partial(batches_of, Activations, length=32)
    run = recovered(job(failing(Quantises, {2: ["forward"]})), batches, ActivationCheckpointing())
    assert_learns_the_same(run, unmeasured(job(), batches()))
    with pytest.raises(BudgetError, match="has written its batch or a large buffer"):
        fit(job(failing(Quantises, {2: ["forward"]})), batches(), ActivationCheckpointing(0.9))
    with pytest.raises(BudgetError, match="the step has changed weights"):
        fit(job(failing(Quantises, {2: ["forward"]}), is_weight=True), batches(), ActivationCheckpointing())


def test_reading_through_data_and_wide_batch_norms_are_no_obstacle():
    class Wide(Quantises):
        def build(self):
            super().build()
            self.norm = nn.BatchNorm1d(2**15)

        def loss(self, x):
            self.norm(x[:2, :1, 0].expand(2, 2**15))
            return super().loss(x)

    options, batches = {"write": id, "is_weight": True}, partial(batches_of, Activations)
    run = recovered(
        partial(failing(Wide, {2: ["forward"]}), **options), batches, ActivationCheckpointing(0.9)
    )
    assert_learns_the_same(run, unmeasured(partial(Wide, **options), batches()))


def test_a_half_updated_model_is_never_saved(tmp_path):
    class Halfway(Failing, Weights):
        def loss(self, x):
            return self.blocks[1:](self.may_fail(self.blocks[0](x))).square().mean()

    def job():
        tasks.append(failing(Halfway, {2: ["backward"]})())
        return tasks[0]

    tasks = []
    with pytest.raises(BudgetError, match="some weights have been updated already"):
        unmeasured(job, batches_of(Weights), MemoryBudget("min"))
    with pytest.raises(PerfkitError, match="updated some weights and not the others"):
        tasks[0].trainer.save_checkpoint(tmp_path / "half.ckpt")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mapped memory only on Linux")
def test_under_real_limits():
    outcome = json.loads(forked_python("-m", "tests.memory.lowered_limit_job").stdout.splitlines()[-1])
    assert outcome == {
        "plain survives a lowered limit": False,
        "survives it": True,
        "has plain training's weights": True,
        "recovered": True,
        "is fast again": True,
        "recompute alone fits the large model": False,
        "MemoryBudget fits it": True,
    }
