"""The profiler changes nothing, leaves nothing, and works with any logger."""

import copy
import pickle
import sys
import threading
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch._dynamo import callback_handler

from perfkit import PerfkitError, StepProfiler
from perfkit.errors import PerfkitWarning
from perfkit.measure import allocations
from perfkit.measure.memory import MemoryMeter
from perfkit.recompute import values as replays
from perfkit.report.statistics import Reservoir, median_interval
from perfkit.trainer.run_log import RunLog
from tests.support.profiling import MemoryLogger, Regression, fit, loader, make_trainer, same_weights


def patches_left(trainer):
    loop = trainer.fit_loop
    owners = [trainer, trainer.strategy, loop.epoch_loop, loop.epoch_loop._results, loop._data_fetcher]
    owners += [loop.epoch_loop.val_loop, torch.autograd]
    assert not replays.replay_listeners and not allocations.start_listeners
    assert sys.getprofile() is None and not callback_handler.start_callbacks
    values = [value for owner in owners if owner is not None for value in vars(owner).values()]
    return [value for value in values if "perfkit_patch" in getattr(value, "__dict__", ())]


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed", "gradient_clip_val": 0.1}])
def test_training_is_unchanged(options):
    plain = fit(**options).lightning_module
    plain_random_state = torch.get_rng_state()
    threads = set(threading.enumerate())
    trainer = fit(profiler := StepProfiler(), **options)
    assert same_weights(trainer.lightning_module, plain)
    assert torch.equal(torch.get_rng_state(), plain_random_state)
    assert not patches_left(trainer) and set(threading.enumerate()) == threads
    assert pickle.loads(pickle.dumps(profiler)).summary == profiler.summary != {}
    params = trainer.logger.params
    assert (params["model"], params["batch_size"], params["strategy"]) == (
        "Regression",
        4,
        "SingleDeviceStrategy",
    )
    assert params["precision"] == options.get("precision", "32-true")
    assert params["hardware"] and params["torch_version"] == torch.__version__


@pytest.mark.parametrize(
    "failing_batch", [2, 5, 7], ids=["while modules are profiled", "while metered", "while neither"]
)
def test_a_fit_that_raises_keeps_its_steps_and_leaves_nothing(failing_batch):
    class Failing(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == failing_batch:
                raise ZeroDivisionError
            return self.loss(batch)

    trainer, model = make_trainer(StepProfiler()), Failing()
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader())
    assert trainer.logger.steps("time/step_ms") == list(range(failing_batch))
    assert trainer.logger.values("summary/batches") == [failing_batch]
    assert not patches_left(trainer) and not torch.autograd._profiler_enabled()
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert same_weights(copy.deepcopy(model), model)


def test_a_fault_in_measuring_or_in_a_logger_does_not_end_training(monkeypatch):
    class Broken(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("no space left")

    plain, good = fit().lightning_module, MemoryLogger()
    with pytest.warns(PerfkitWarning, match="Broken.*no space left"):
        assert same_weights(fit(StepProfiler(), logger=[Broken(), good]).lightning_module, plain)
    assert len(good.steps("time/step_ms")) == 10

    monkeypatch.setattr(MemoryMeter, "start", lambda self: 1 / 0)
    with pytest.warns(PerfkitWarning, match="stopped measuring"):
        assert same_weights(fit(StepProfiler()).lightning_module, plain)


class Plans(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        self.run_log = RunLog(trainer)
        self.run_log.log_artifact("plans/a.json", "old")
        self.run_log.log_artifact("plans/a.json", b"new")


def test_a_csv_logger_gets_metrics_parameters_and_artifacts():
    fit(StepProfiler(), plans := Plans(), logger=pl.loggers.CSVLogger("logs", name="", version="v"))
    assert plans.run_log.keeps_artifacts and Path("logs/v/plans/a.json").read_text() == "new"
    assert Path("logs/v/earlier/plans/a.1.json").read_text() == "old"
    assert "summary/step_ms" in Path("logs/v/metrics.csv").read_text()
    assert "hardware" in Path("logs/v/hparams.yaml").read_text()


@pytest.mark.parametrize("options", [{"logger": False}, {"fast_dev_run": True}])
def test_without_a_logger_there_is_still_a_summary(options):
    fit(profiler := StepProfiler(), plans := Plans(), **options)
    assert profiler.summary["summary/step_ms"] > 0 and profiler.summary["summary/peak_mib"] > 0
    assert not plans.run_log.keeps_artifacts and not list(Path().iterdir())


def test_the_other_lightning_package():
    from lightning.pytorch.demos.boring_classes import BoringModel

    make_trainer(profiler := StepProfiler(), logger=False, package=lightning.pytorch, max_steps=7).fit(
        BoringModel()
    )
    assert profiler.summary["summary/batches"] == 7


def test_the_learning_rate_finder_is_not_measured():
    model, trainer = Regression(), make_trainer(StepProfiler())
    pl.tuner.Tuner(trainer).lr_find(model, loader(), num_training=5, update_attr=False)
    trainer.fit(model, loader())
    assert trainer.logger.values("summary/batches") == [10]
    assert len(trainer.logger.steps("time/step_ms")) == 10


def test_two_profilers_are_refused():
    with pytest.raises(PerfkitError, match="Keep one"):
        fit(StepProfiler(), StepProfiler())


def test_the_interval_covers_the_median_of_drifting_noise_and_the_sample_is_bounded():
    generator = torch.Generator().manual_seed(0)
    covered = 0
    for _ in range(100):
        values = 100 + torch.randn(40, generator=generator).repeat_interleave(10)
        low, high = median_interval(values.tolist())
        covered += low <= 100 <= high
        assert high - low < 2
    assert covered >= 85

    sample = Reservoir(100)
    for value in range(10_000):
        sample.add(value)
    kept = sample.in_order()
    assert len(kept) == 100 and kept == sorted(kept) and 3500 < kept[50] < 6500
