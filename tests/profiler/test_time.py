"""Each millisecond goes to the right part. A fake clock makes the figures exact."""

import pytest
import pytorch_lightning as pl
import torch

from perfkit import StepProfiler
from perfkit.measure import step_clock
from perfkit.trainer.protocols import HasPlan
from tests.support.profiling import PARTS, Regression, fit, loader, make_trainer


def slow_loader(spend, samples=40):
    def collate(rows):
        spend(10)
        return torch.utils.data.default_collate(rows)

    return loader(samples, collate_fn=collate)


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        self.spend(8)
        return super().step() or loss


class Slow(Regression):
    """Transfer 3 ms, forward 20, backward 40, optimizer 8, other 5."""

    def __init__(self, spend):
        super().__init__()
        self.spend = spend

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.spend(1)
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.spend(2)
        return batch

    def loss(self, batch):
        self.spend(20)
        loss = super().loss(batch)
        if loss.requires_grad:
            loss.register_hook(lambda _: self.spend(40))
        return loss

    def on_train_batch_end(self, *args):
        self.spend(5)

    def optimizer_for(self, parameters):
        optimizer = SlowSGD(parameters, lr=0.01)
        optimizer.spend = self.spend
        return optimizer

    def configure_optimizers(self):
        return self.optimizer_for(self.parameters())


USUAL = {"data": 10, "transfer": 3, "forward": 20, "backward": 40, "optimizer": 8, "other": 5}


def assert_every_step(logger, batches, **expected):
    for part in PARTS:
        assert logger.values(f"time/{part}_ms") == pytest.approx([expected[part]] * batches, abs=1e-6), part
    assert logger.values("time/step_ms") == pytest.approx([sum(expected.values())] * batches)
    assert logger.steps("time/step_ms") == list(range(batches))


def test_parts_throughput_and_summary(clock):
    profiler = StepProfiler()
    logger = fit(profiler, model=Slow(clock.spend), data=slow_loader(clock.spend), max_epochs=2).logger
    assert_every_step(logger, 20, **USUAL)
    assert logger.values("throughput/samples_per_s") == pytest.approx([4 / 0.086] * 20)
    summary = {key.removeprefix("summary/"): value for key, value in profiler.summary.items()}
    for key in ("step_ms", "step_p95_ms", "step_mean_ms", "step_ms_low", "step_ms_high"):
        assert summary[key] == pytest.approx(86)
    assert {part: summary[f"{part}_ms"] for part in PARTS} == pytest.approx(USUAL)
    assert (summary["samples"], summary["batches"]) == (80, 20)
    assert logger.points["summary/step_ms"] == [(19, summary["step_ms"])]


def test_validation_and_saving_inside_an_epoch_are_no_part_of_a_step(clock):
    class Validated(Slow):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), batch_size=99)

        def on_save_checkpoint(self, checkpoint):
            self.spend(500)

    saving = pl.callbacks.ModelCheckpoint(every_n_train_steps=4)
    trainer = make_trainer(StepProfiler(), saving, val_check_interval=3, enable_checkpointing=True)
    trainer.fit(Validated(clock.spend), slow_loader(clock.spend), slow_loader(clock.spend, 8))
    assert_every_step(trainer.logger, 10, **USUAL)
    assert trainer.logger.values("summary/samples") == [40]


def test_accumulation_that_does_not_divide_the_epoch(clock):
    logger = fit(StepProfiler(), model=Slow(clock.spend), accumulate_grad_batches=4).logger
    assert logger.values("time/optimizer_ms") == pytest.approx([0, 0, 0, 8, 0, 0, 0, 8, 0, 8])
    assert logger.values("time/backward_ms") == pytest.approx([40] * 10)

    sizes = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
    batches = torch.utils.data.DataLoader(
        [(torch.ones(n, 4), torch.ones(n, 1)) for n in sizes], batch_size=None
    )
    trainer = fit(StepProfiler(log_every=3), model=Slow(clock.spend), data=batches, accumulate_grad_batches=4)
    assert trainer.global_step == 3
    assert trainer.logger.steps("time/step_ms") == [2, 5, 8, 9]
    assert trainer.logger.values("summary/samples") == [sum(sizes)]


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("bare_backward", [False, True])
def test_manual_optimization_with_two_optimizers_and_a_closure(clock, wrapped, bare_backward):
    class Manual(Slow):
        def __init__(self, spend):
            super().__init__(spend)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            first, second = self.optimizers(use_pl_optimizer=wrapped)
            backward = torch.Tensor.backward if bare_backward else self.manual_backward
            backward(self.loss(batch))
            first.step()
            second.step(closure=lambda: backward(self.loss(batch)))
            self.zero_grad()

        def configure_optimizers(self):
            return [self.optimizer_for(self.net[index].parameters()) for index in (0, 3)]

    trainer = fit(StepProfiler(), model=Manual(clock.spend), data=slow_loader(clock.spend))
    assert_every_step(trainer.logger, 10, **USUAL | {"forward": 40, "backward": 80, "optimizer": 16})
    assert not any(o._optimizer_step_pre_hooks or o._optimizer_step_post_hooks for o in trainer.optimizers)


def test_a_step_that_fetches_by_itself(clock):
    class Fetching(Slow):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    logger = fit(StepProfiler(), model=Fetching(clock.spend), data=slow_loader(clock.spend)).logger
    assert_every_step(logger, 10, **USUAL | {"transfer": 0})
    assert logger.values("summary/samples") == [40]


def test_a_second_fit_goes_on_counting(clock):
    profiler, model, data = StepProfiler(), Slow(clock.spend), slow_loader(clock.spend)
    trainer = fit(profiler, model=model, data=data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    fit(profiler, model=model, data=data, logger=trainer.logger)
    assert_every_step(trainer.logger, 30, **USUAL)
    assert trainer.logger.points["summary/batches"] == [(9, 10), (19, 10), (29, 10)]


def test_warm_up_and_planning_are_left_out_of_the_summary(clock):
    class Planner(HasPlan, pl.Callback):
        is_planning, plan = False, None

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.is_planning = batch_idx == 8
            clock.spend(1000 if batch_idx < 5 or self.is_planning else 0)

    profiler = StepProfiler()
    fit(profiler, Planner(), model=Slow(clock.spend), data=slow_loader(clock.spend, 60))
    assert profiler.summary["summary/step_mean_ms"] == pytest.approx(86)


def test_windows_follow_the_first_thousand_batches(clock):
    class Hiccup(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            clock.spend(700 if batch_idx == 1050 else 1)

    class Bare(Regression):
        def training_step(self, batch, batch_idx):
            return None

    data = torch.utils.data.DataLoader([torch.ones(2)] * 1130, batch_size=None)
    logger = fit(StepProfiler(), Hiccup(), model=Bare(), data=data).logger
    assert logger.steps("time/step_ms") == [*range(1000), 1099, 1129]
    assert logger.values("time/step_ms")[-2:] == pytest.approx([1, 1])
    assert logger.values("time/step_max_ms") == pytest.approx([700, 1])


class QueuedDevice:
    """Runs work after the host has moved on, as a GPU does."""

    def __init__(self, clock):
        self.clock, self.busy_until, self.stalls = clock, 0.0, 0

    def launch(self, ms):
        self.busy_until = max(self.busy_until, self.clock.now) + ms / 1000

    def drain(self):
        self.clock.now = max(self.clock.now, self.busy_until)

    def record(self):
        device = self

        class Event:
            at = max(self.busy_until, self.clock.now)

            def query(self):
                return self.at <= device.clock.now

            def synchronize(self):
                device.stalls += not self.query()
                device.clock.now = max(device.clock.now, self.at)

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return (later.at - self.at) * 1000

        return Event()


@pytest.mark.parametrize("overlap", [False, True])
def test_queued_work_is_compute_and_not_waiting_for_data(clock, monkeypatch, overlap):
    device = QueuedDevice(clock)
    monkeypatch.setattr(step_clock, "event_recorders", lambda devices: [device.record])

    def load(ms):
        if not overlap:
            device.drain()
        clock.spend(ms)

    class Queued(Regression):
        def loss(self, batch):
            device.launch(90)
            return super().loss(batch)

    logger = fit(StepProfiler(), model=Queued(), data=slow_loader(load)).logger
    assert logger.values("time/forward_ms") == pytest.approx([90] * 10)
    assert logger.values("time/data_ms") == pytest.approx([10] + [0 if overlap else 10] * 9, abs=1e-6)
    assert device.stalls <= 10 if overlap else device.stalls == 1  # Only once training is over.


@pytest.mark.cuda
def test_cuda_time_and_memory():
    class Heavy(Regression):
        def loss(self, batch):
            if self.trainer.global_step == 7:
                torch.empty(2**28, dtype=torch.uint8, device=self.device)
            torch.cuda._sleep(50_000_000)
            return super().loss(batch)

    profiler = StepProfiler()
    logger = fit(profiler, model=Heavy(), data=loader(80), accelerator="cuda", devices=1).logger
    assert profiler.summary["summary/forward_ms"] > 0.7 * profiler.summary["summary/step_ms"] > 5
    peaks = logger.values("memory/peak_mib")
    assert len(peaks) == len(logger.values("memory/reserved_mib")) == 20
    assert peaks[7] > peaks[8] + 250
