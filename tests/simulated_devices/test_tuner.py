"""`PlacementTuner` under `PlacementStrategy`. Made-up times decide which placement is fastest."""

import copy
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from perfkit import ActivationCheckpointing, PlacementStrategy, PlacementTuner, StepProfiler, load_plan
from perfkit.errors import PerfkitWarning
from perfkit.formats.device_graph import DeviceGraph
from perfkit.measure.device_probe import DeviceProbe
from tests.simulated_devices.test_auto import MIB, wide_net
from tests.support import nets
from tests.support.placement import Task, assert_same, assert_same_training, fit, loader, make, residual_net
from tests.tuning.support import MadeUpTime, trials_of

pytestmark = pytest.mark.filterwarnings("error::perfkit.errors.PerfkitWarning")


def small_net():
    return residual_net(blocks=1)


class Pace(pl.Callback):
    """A batch takes each weight's share of its device's milliseconds. It notes where each batch ran."""

    def __init__(self, clock, ms_of):
        self.clock, self.ms_of, self.homes = clock, ms_of, []

    def on_before_backward(self, trainer, module, loss):
        weights = list(module.parameters())
        ms = sum(self.ms_of(str(w.device), len(self.homes)) * w.numel() for w in weights)
        self.clock.pass_ms(ms / sum(w.numel() for w in weights))

    def on_train_batch_end(self, trainer, module, *_):
        self.homes.append(sorted({str(weight.device) for weight in module.parameters()}))


@pytest.fixture
def alike(monkeypatch):
    """Two devices that measure the same, behind slow links. So the first candidate is the other one."""
    described = nets.device_graph()["devices"][1]

    def survey(devices, dtype):
        pair = [
            {**described, "name": str(device), "neighbours": [{"device": 1 - at, "comm_channel": at}]}
            for at, device in enumerate(devices)
        ]
        links = [{"bandwidth": 1, "latency_ms": 1}] * 2
        return DeviceProbe(DeviceGraph.model_validate({"devices": pair, "comm_channels": links}), False)

    monkeypatch.setattr("perfkit.placement.auto.probe_devices", survey)
    monkeypatch.setattr("perfkit.report.placement_picture.placement_svg", str)  # It is slow.


@pytest.fixture
def clock(monkeypatch, alike):
    return MadeUpTime(monkeypatch)


def tuned(model, devices, data, *callbacks, trials=2, steps=2, **options):
    tuner = PlacementTuner(trials, steps_per_trial=steps)
    strategy = PlacementStrategy({"": devices[0]}, devices=devices[:2])
    logger = options.setdefault("logger", CSVLogger("logs"))
    trainer = fit(model, strategy, data, callbacks=[tuner, *callbacks], **options)
    return trainer, trials_of(logger)


class Keeps(Task):
    """It holds tensors that no move knows of."""

    def on_fit_start(self):
        self.scale, self.kept = torch.ones(8).to(self.device), []

    def training_step(self, batch, batch_idx):
        loss = super().training_step((batch[0] * self.scale, batch[1]), batch_idx)
        self.kept.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.total = torch.stack(self.kept).sum().item()


def test_real_steps_under_every_candidate_train_as_untuned_ones(devices):
    plain, model, profiler = make(small_net, Keeps), make(small_net, Keeps), StepProfiler()
    options = {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "max_epochs": 2,
        "validation": loader(1),
    }
    fit(plain, data=loader(7), **options)
    random_state = torch.get_rng_state()
    trainer, rows = tuned(model, devices, loader(7), profiler, steps=1, **options)

    assert_same_training(model, plain)
    assert_same(model.total, plain.total)
    assert devices[0].startswith("cuda") or torch.equal(torch.get_rng_state(), random_state)
    assert len({row["placement"] for row in rows}) > 1
    assert all(float(row["predicted_ms"]) > 0 and float(row["measured_ms"]) > 0 for row in rows)
    assert not torch.overrides._get_current_function_mode_stack()
    assert "run" not in vars(trainer.fit_loop.epoch_loop.automatic_optimization)
    assert "batch_to_device" not in vars(trainer.strategy)
    assert pickle.loads(pickle.dumps(trainer.callbacks[0])).plan == trainer.callbacks[0].plan
    copy.deepcopy(model.net)


def test_it_leaves_a_slow_device_and_again_when_the_other_slows(devices, clock):
    def ms_of(device, batch):
        return 20 if device == devices[0] else 10 if batch < 20 else 50

    plain, model, pace = make(small_net), make(small_net), Pace(clock, ms_of)
    fit(plain, data=loader(46))
    trainer, rows = tuned(model, devices, loader(46), pace, trials=1)

    assert_same_training(model, plain)
    assert pace.homes[12:30] == [[devices[1]]] * 18 and pace.homes[-1] == [devices[0]]
    winners = [(row["round"], row["placement"], row["measured_ms"]) for row in rows if row["result"] == "won"]
    assert winners == [("1", f"all on {devices[1]}", "10.0"), ("2", f"all on {devices[0]}", "20.0")]
    assert float(rows[3]["predicted_ms"]) == pytest.approx(10, rel=0.15)  # Its own trial corrected it.
    logged = Path(trainer.logger.log_dir, "plans/placement.json")
    assert load_plan(logged) == trainer.strategy.plan == trainer.callbacks[0].plan
    fit(model, PlacementStrategy(logged), loader(1))
    assert set(model.weight_devices.values()) == {devices[0]}


def test_it_drops_the_first_step_after_a_move_and_stays_for_a_small_gain(devices, clock):
    def ms_of(device, batch):
        has_moved = not pace.homes or pace.homes[-1] != [device]
        return 500 if has_moved else 10 if device == devices[0] else 9.8

    pace = Pace(clock, ms_of)
    _, rows = tuned(make(small_net), devices, loader(8), pace, trials=1)
    assert [(row["measured_ms"], row["result"]) for row in rows] == [("10.0", "won"), ("9.8", "timed")]
    assert pace.homes == [[devices[0]]] * 3 + [[devices[1]]] * 3 + [[devices[0]]] * 2


@pytest.mark.parametrize("stop", [4, 13], ids=["in a trial", "settled"])
def test_a_resumed_run_goes_on_where_it_was(devices, clock, stop):
    def run(**options):
        pace = Pace(clock, lambda device, batch: 20 if device == devices[0] else 10)
        return *tuned(
            make(small_net), devices, loader(1), pace, trials=1, max_epochs=-1, **options
        ), pace.homes

    run(max_steps=stop)[0].save_checkpoint("tuned.ckpt")
    torch.load("tuned.ckpt", weights_only=True)
    trainer, rows, homes = run(max_steps=15, ckpt_path="tuned.ckpt")
    assert homes[0] == homes[-1] == [devices[1]]
    assert [row["role"] for row in rows] == (
        ["start", "candidate", "recheck", "recheck"] if stop == 4 else []
    )
    assert load_plan(Path(trainer.logger.log_dir, "plans/placement.json")) == trainer.callbacks[0].plan

    pace = Pace(clock, lambda device, batch: 10)
    tuned(
        make(small_net),
        devices[2:],
        loader(1),
        pace,
        max_epochs=-1,
        max_steps=stop + 1,
        ckpt_path="tuned.ckpt",
    )
    assert pace.homes == [[devices[2]]]  # The checkpoint's devices are not these.


class Fragile(Task):
    """It fails once on another device than its first, after changing all that it can."""

    where = None
    failures = 0

    def on_fit_start(self):
        self.first_device, self.calls = self.device, 0

    def fail(self, where):
        if (
            where == self.where
            and self.device != self.first_device
            and self.trainer.fit_loop.total_batch_idx % 2
        ):
            Fragile.failures += 1
            raise torch.OutOfMemoryError("out of memory")

    def training_step(self, batch, batch_idx):
        self.calls += 1
        batch[0].mul_(1 + self.calls / 10)
        loss = super().training_step(batch, batch_idx)
        self.fail("forward")
        return loss

    def on_after_backward(self):
        self.fail("backward")

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.fail("optimizer")


class FragileByHand(Fragile):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()
        self.fail("by hand")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@pytest.mark.parametrize("where", ["forward", "backward", "optimizer", "by hand"])
def test_a_batch_that_runs_out_of_memory_runs_again_as_if_for_the_first_time(
    devices, alike, where, monkeypatch
):
    task, options = (FragileByHand, {}) if where == "by hand" else (Fragile, {"accumulate_grad_batches": 2})
    plain, model = make(small_net, task), make(small_net, task)
    model.where = where
    monkeypatch.setattr(Fragile, "failures", 0)
    expected = fit(plain, data=loader(8), **options)
    trainer, rows = tuned(model, devices, loader(8), trials=1, steps=1, **options)

    assert Fragile.failures == 1 and [row["result"] for row in rows] == ["won", "out of memory"]
    assert_same_training(model, plain)
    assert_same(trainer.callback_metrics["loss_epoch"].cpu(), expected.callback_metrics["loss_epoch"])
    assert (model.calls, trainer.global_step) == (8, expected.global_step)
    assert set(model.weight_devices.values()) == {devices[0]}


def test_a_device_that_fills_up_during_a_move_loses_nothing(devices, alike, simulated):
    class AnotherJob(pl.Callback):
        def on_train_batch_end(self, *_):
            simulated.memory.capacity[1] = 700

    plain, model = make(small_net), make(small_net)
    fit(plain, data=loader(5))
    _, rows = tuned(model, devices, loader(5), AnotherJob(), trials=1, steps=1)
    assert [row["result"] for row in rows] == ["won", "out of memory"]
    assert_same_training(model, plain)


def test_a_model_too_large_for_one_device_tries_only_placements_that_fit(devices, simulated):
    plain, model = make(wide_net), make(wide_net)
    simulated.memory.reset(capacity=5 * MIB)
    fit(plain, data=loader(7))
    tuner = PlacementTuner(2, steps_per_trial=1)
    fit(model, PlacementStrategy(devices=devices), loader(7), callbacks=[tuner])
    rows = [row.model_dump() for row in tuner.state.rows]
    assert_same_training(model, plain)
    assert len({row["placement"] for row in rows}) == 3 and all(row["measured_ms"] for row in rows)
    assert not any(row["placement"].startswith("all on") for row in rows)


def test_it_waits_for_lazy_layers_and_works_beside_recompute(devices, alike):
    def lazy_net():
        return nn.Sequential(nn.LazyLinear(8), small_net())

    plain, model = make(lazy_net), make(lazy_net)
    fit(plain, data=loader(6))
    assert len(tuned(model, ["cpu", devices[0]], loader(6), steps=1)[1]) >= 2
    assert_same_training(model, plain)

    plain, model, recompute = make(), make(), ActivationCheckpointing(budget="min")
    fit(plain, data=loader(7, (256, 8)))
    assert len(tuned(model, devices, loader(7, (256, 8)), recompute, steps=1)[1]) > 1
    assert recompute.plan.recompute
    assert_same_training(model, plain)


def test_a_fault_in_the_search_stops_the_tuning_and_not_the_training(devices, alike, monkeypatch):
    monkeypatch.setattr("perfkit.placement.planning.trial_candidates.quick_search", None)
    plain, model = make(small_net), make(small_net)
    fit(plain)
    with pytest.warns(PerfkitWarning, match="stopped tuning"):
        tuned(model, devices, loader(), steps=1)
    assert_same_training(model, plain)
