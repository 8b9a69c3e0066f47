import copy
import inspect
import pickle
import re
import sys

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from torch import nn

from perfkit import ActivationCheckpointing, BudgetError, PerfkitError, load_plan
from perfkit.errors import PerfkitWarning
from perfkit.memory import budget, controller
from perfkit.recompute.planning.planner import Planner
from tests.support.budgets import (
    QUIET,
    ROWS,
    WIDTH,
    Task,
    assert_exact_within,
    assert_same_training,
    loader,
    rows,
    stack,
    train,
    unmeasured,
)


@pytest.fixture(scope="module")
def plain():
    return train(Task, rows())


class Logged(pl.loggers.Logger):
    name, version = "logged", 0

    def __init__(self):
        super().__init__()
        self.metrics = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.metrics |= metrics


@pytest.mark.parametrize("budget", [0.8, 0.5, 0.3])
@pytest.mark.full_search
def test_the_prediction_is_within_three_percent_of_the_measurement(budget):
    planned, plain = assert_exact_within(budget)
    plan = planned.callback.plan
    assert plan.plain_activation_bytes == pytest.approx(plain.activations[-1], rel=0.01)
    assert plan.activation_bytes == pytest.approx(planned.activations[-1], rel=0.03)
    sizes, costs = zip(*((point.activation_bytes, point.recompute_ms) for point in plan.curve), strict=True)
    assert len(sizes) > 3 and sizes[0] == plan.plain_activation_bytes
    assert list(sizes) == sorted(sizes, reverse=True) and list(costs) == sorted(costs)


def test_max_memory_binds_from_the_first_step(plain):
    limit = max(plain.peaks) - int(0.6 * plain.activations[-1])
    planned = train(Task, rows(), ActivationCheckpointing(max_memory=limit))
    assert_same_training(planned, plain)
    assert max(planned.peaks) <= limit


@pytest.mark.parametrize("options", [{}, {"budget": 1}, {"max_memory": "1 GiB"}])
def test_a_step_that_fits_runs_with_no_mode_and_no_hooks(plain, options):
    class Looking(Task):
        def training_step(self, batch, batch_idx):
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
            assert batch_idx == 0 or not (torch._C._len_torch_dispatch_stack() or hooks)
            return super().training_step(batch, batch_idx)

    planned = unmeasured(Looking, rows(), ActivationCheckpointing(**options))
    assert_same_training(planned, plain)
    assert not planned.callback.plan.recompute


def refusal(callback, make=Task):
    torch.manual_seed(0)
    task = make()
    before = copy.deepcopy(list(task.parameters()))
    with pytest.raises(BudgetError) as caught:
        train(lambda: task, rows(), callback)
    assert all(map(torch.equal, before, task.parameters()))
    return pickle.loads(pickle.dumps(caught.value))


def test_an_impossible_share_names_the_least_that_works(plain):
    error = refusal(ActivationCheckpointing(0.01))
    assert f"budget={error.least_share:g}" in str(error)
    assert_exact_within(error.least_share)
    least = train(Task, rows(), ActivationCheckpointing("min"))
    assert_same_training(least, plain)
    assert least.activations[-1] == pytest.approx(error.least_bytes, rel=0.03)


def test_an_impossible_size_names_the_least_that_works():
    error = refusal(ActivationCheckpointing(max_memory="600KiB"))
    assert "smaller batch" in str(error)
    least = re.search(r'max_memory="(.*?)"', str(error))[1]
    assert max(train(Task, rows(), ActivationCheckpointing(max_memory=least)).peaks[1:]) <= error.least_bytes


def test_it_says_when_the_weights_are_what_does_not_fit():
    error = refusal(ActivationCheckpointing(max_memory="2MiB"), lambda: Task(nn.Linear(WIDTH, 8192)))
    assert re.search(
        r"weights \(1.0 MiB\).*optimizer state \(2.1 MiB.*recompute cannot help.*LoRA", str(error)
    )


def test_a_later_batch_that_cannot_fit_warns_and_trains_on(plain):
    batches = rows(size=[ROWS, ROWS, 16 * ROWS, 16 * ROWS])
    with pytest.warns(PerfkitWarning, match="smallest plan"):
        planned = train(Task, batches, ActivationCheckpointing(max_memory=max(plain.peaks)))
    larger = train(Task, batches)
    assert_same_training(planned, larger)
    assert planned.activations[-1] < 0.3 * larger.activations[-1]


def test_a_peak_over_the_prediction_is_corrected(plain, monkeypatch):
    def optimistic(graph, link, levels):
        return Planner(graph, levels=levels._replace(start=0 * levels.start, peak=0 * levels.peak))

    monkeypatch.setattr(controller, "Planner", optimistic)
    planned = train(Task, rows(6), ActivationCheckpointing(0.4))
    assert planned.activations[1] > 0.4 * plain.activations[1] >= max(planned.activations[4:])


def test_a_saved_plan_is_used_as_it_is(plain, monkeypatch):
    first = train(Task, rows(), ActivationCheckpointing(0.4))
    first.callback.plan.save("plan.json")
    assert load_plan("plan.json") == first.callback.plan
    monkeypatch.setattr(controller, "Planner", None)
    again = train(Task, rows(), ActivationCheckpointing(plan="plan.json"))
    assert_same_training(again, plain)
    assert again.activations[2:] == first.activations[2:]
    with pytest.raises(PerfkitError, match=r"another model.*no module model\.4.*parameters"):
        train(lambda: Task(stack(depth=4)), rows(), ActivationCheckpointing(plan="plan.json"))
    with pytest.warns(PerfkitWarning, match="needs more memory"):
        train(Task, rows(1, 2 * ROWS), ActivationCheckpointing(plan="plan.json"))


def test_a_resumed_run_keeps_its_plan_without_planning(plain, monkeypatch):
    first = train(Task, rows(), ActivationCheckpointing(0.4))
    first.trainer.save_checkpoint("last.ckpt")
    changed = train(Task, rows(), ActivationCheckpointing(0.7), ckpt_path="last.ckpt", max_epochs=2)
    assert changed.callback.plan.share > 0.4
    monkeypatch.setattr(controller, "Planner", None)
    resumed = train(Task, rows(), ActivationCheckpointing(0.4), ckpt_path="last.ckpt", max_epochs=2)
    assert resumed.callback.plan == first.callback.plan
    assert max(resumed.activations[1:]) <= 0.4 * plain.activations[-1]


class Stateful(Task):
    def __init__(self):
        super().__init__()
        self.calls, self.history, self.generator = 0, [], torch.Generator().manual_seed(1)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.history.append(batch_idx)
        loss = super().training_step(batch + torch.rand((), generator=self.generator), batch_idx)
        self.log("loss", loss, on_epoch=True)
        return loss * self.calls * len(self.history)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize("make", [Stateful, Manual])
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_verify_reports_and_leaves_no_trace(make, capsys):
    logger = Logged()
    plain, planned = (
        unmeasured(make, rows()),
        unmeasured(make, rows(), ActivationCheckpointing(0.4, verify=True), logger=logger),
    )
    assert_same_training(planned, plain)
    assert planned.trainer.global_step == plain.trainer.global_step
    assert planned.trainer.callback_metrics == plain.trainer.callback_metrics
    assert logger.metrics["verify/output_difference"] == logger.metrics["verify/gradient_difference"] == 0
    assert 0.6 <= logger.metrics["verify/memory_cut"] < 0.8
    assert logger.metrics["verify/time_overhead"] > -1 and logger.metrics["verify/solve_s"] > 0
    assert "Memory cut" in capsys.readouterr().out


def test_verify_sees_a_difference():
    logger = Logged()
    with pytest.warns(PerfkitWarning, match="other results"):
        unmeasured(
            lambda: Task(
                loss=lambda model, x: model(x).square().mean() * (1 + torch._C._len_torch_dispatch_stack())
            ),
            rows(1),
            ActivationCheckpointing(0.5, verify=True),
            logger=logger,
        )
    assert logger.metrics["verify/output_difference"] > 0 and logger.metrics["verify/gradient_difference"] > 0


# Lightning 2.6 caps the search, and takes a margin off what it finds.
_SEARCH_OPTIONS = inspect.signature(Tuner.scale_batch_size).parameters
UNCAPPED = {
    name: value for name, value in {"margin": 0.0, "max_val": 40_000}.items() if name in _SEARCH_OPTIONS
}


class Sized(Task):
    batch_size = 1024

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(40_000, WIDTH), batch_size=self.batch_size)


@pytest.mark.slow
def test_the_batch_size_search_leaves_the_reserve_alone(monkeypatch):
    def found(usable_mib):
        monkeypatch.setattr(budget, "free_bytes", lambda device, processes: 8 * 2**20)
        monkeypatch.setattr(budget, "usable_bytes", lambda device, free: usable_mib * 2**20)
        trainer = pl.Trainer(accelerator="cpu", callbacks=[ActivationCheckpointing()], **QUIET)
        return Tuner(trainer).scale_batch_size(Sized(), init_val=2048, steps_per_trial=1, **UNCAPPED)

    assert found(usable_mib=8) == 2 * found(usable_mib=4)


@pytest.mark.slow
def test_the_predicted_largest_batches_are_what_a_search_finds():
    limit, logger = 12 * 2**20, Logged()
    train(Task, rows(2, 512), ActivationCheckpointing(max_memory=limit), logger=logger)
    task = Sized()
    trainer = pl.Trainer(accelerator="cpu", callbacks=[ActivationCheckpointing(max_memory=limit)], **QUIET)
    found = Tuner(trainer).scale_batch_size(
        task, mode="binsearch", init_val=4096, max_trials=7, steps_per_trial=1, **UNCAPPED
    )
    assert logger.metrics["checkpoint/largest_batch"] == pytest.approx(found, rel=0.1)
    assert max(train(Task, rows(3, found), ActivationCheckpointing(max_memory=limit)).peaks[1:]) <= limit
    without = int(logger.metrics["checkpoint/largest_batch_plain"])
    assert (
        max(train(Task, rows(2, without)).peaks)
        <= limit
        < max(train(Task, rows(2, int(without * 1.1))).peaks)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 40}, "ambiguous"),
        ({"budget": "40"}, "ambiguous"),
        ({"budget": 0}, "out of range"),
        ({"budget": float("nan")}, "out of range"),
        ({"budget": True}, "not a share"),
        ({"budget": "6GiB"}, "max_memory='6GiB'"),
        ({"max_memory": 6}, "ambiguous"),
        ({"max_memory": "6 gigs"}, "not a size"),
        ({"plan": "absent.json"}, "absent.json"),
        ({"plan": "absent.json", "budget": 0.5}, "Give only one"),
        ({"verify": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(PerfkitError, match=message):
        ActivationCheckpointing(**options)


@pytest.mark.parametrize("fails_in", [None, "forward", "backward", "hook"])
@pytest.mark.parametrize("at_step", [0, 1, 3])
@pytest.mark.slow
def test_nothing_is_left_behind(fails_in, at_step):
    class Failing(Task):
        def fail(self, place):
            if place == fails_in and self.global_step == at_step:
                raise KeyError(place)

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss.register_hook(lambda gradient: self.fail("backward"))
            self.fail("forward")
            return loss

        def on_before_zero_grad(self, optimizer):
            self.fail("hook")

    run_backward, task, callback = (
        torch.autograd._engine_run_backward,
        Failing(),
        ActivationCheckpointing(0.5),
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **QUIET)
    try:
        trainer.fit(task, loader(rows(size=256)))
        assert fails_in is None
    except KeyError as error:
        assert error.args == (fails_in,)
    assert not {"training_step", "backward", "optimizer_step"} & set(vars(trainer.strategy))
    assert torch.autograd._engine_run_backward is run_backward and sys.getprofile() is None
    assert not torch._C._len_torch_dispatch_stack() and not torch.autograd._profiler_enabled()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert not any(parameter._post_accumulate_grad_hooks for parameter in task.parameters())
    pickle.dumps((task.model, callback.plan))


def test_beside_lightnings_own_profiler(plain):
    with pytest.warns(PerfkitWarning, match="estimates memory"):
        planned = train(Task, rows(), ActivationCheckpointing(0.6), measure=False, profiler="pytorch")
    assert_same_training(planned, plain)
    again = train(Task, rows(), ActivationCheckpointing(plan=planned.callback.plan))
    assert again.activations[-1] <= 0.6 * plain.activations[-1]


def test_the_other_lightning_package(plain):
    import lightning.pytorch as other

    class OtherTask(other.LightningModule):
        training_step, configure_optimizers = Task.training_step, Task.configure_optimizers

    torch.manual_seed(0)
    task, source, callback = OtherTask(), Task(), ActivationCheckpointing("40%")
    task.model, task.loss = source.model, source.loss
    other.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **QUIET).fit(task, loader(rows()))
    assert all(torch.equal(value, plain.states[-1][name]) for name, value in task.state_dict().items())
    assert callback.plan.share <= 0.4
