"""Each of Lightning's own callbacks, and what a fit with it must leave."""

import functools
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks as stock
from torch.optim.swa_utils import get_ema_avg_fn

from tests.support.strategies import Net, assert_has, loader, saved, trainer_for


class Unfreezes(stock.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone, train_bn=False)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.backbone, optimizer)


class Writes(stock.BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, *_):
        model.written = prediction.cpu()[:4]


class KeepsSamples(pl.loggers.CSVLogger):
    samples = 0

    def log_metrics(self, metrics, step=None):
        self.samples = metrics.get("train/samples", self.samples)
        if "train/samples_per_sec" in metrics:
            self.copies = round(metrics["train/samples_per_sec"] / metrics["train/device/samples_per_sec"])


def pruning(**options):
    return stock.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"], **options)


CALLBACKS = {
    "BackboneFinetuning": lambda: stock.BackboneFinetuning(1),
    "BaseFinetuning": Unfreezes,
    "BasePredictionWriter": Writes,
    "DeviceStatsMonitor": lambda: stock.DeviceStatsMonitor(cpu_stats=False),
    "EarlyStopping": lambda: stock.EarlyStopping("held_out", min_delta=10, patience=1),
    "GradientAccumulationScheduler": lambda: stock.GradientAccumulationScheduler({1: 2}),
    "LambdaCallback": lambda: stock.LambdaCallback(on_train_epoch_end=lambda _, model: model.state_dict()),
    "LearningRateFinder": lambda: stock.LearningRateFinder(1e-3, 0.1, 14, attr_name="lr"),
    "LearningRateMonitor": lambda: stock.LearningRateMonitor(log_momentum=True),
    "ModelCheckpoint": lambda: stock.ModelCheckpoint(monitor="held_out"),
    "ModelPruning": pruning,
    "ModelPruning, local": lambda: pruning(use_global_unstructured=False, prune_on_train_epoch_end=False),
    "ModelPruning, kept": lambda: pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False),
    "ModelSummary": lambda: stock.ModelSummary(-1),
    "OnExceptionCheckpoint": lambda: stock.OnExceptionCheckpoint("."),
    "SpikeDetection": lambda: stock.SpikeDetection(rtol=100),
    "StochasticWeightAveraging": lambda: stock.StochasticWeightAveraging(0.02, 2, 1),
    "ThroughputMonitor": lambda: stock.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2),
    "Timer": lambda: stock.Timer("00:01:00:00"),
    "TQDMProgressBar": stock.TQDMProgressBar,
}
if hasattr(stock, "WeightAveraging"):
    CALLBACKS["WeightAveraging"] = lambda: stock.WeightAveraging(avg_fn=get_ema_avg_fn(0.5))
if hasattr(stock, "EMAWeightAveraging"):
    CALLBACKS["EMAWeightAveraging"] = lambda: stock.EMAWeightAveraging(decay=0.5, use_buffers=False)
RESUMED = ("BackboneFinetuning", "StochasticWeightAveraging", "WeightAveraging")
# Bases, those that only draw otherwise, and one that Lightning itself refuses on several ranks.
LEFT_OUT = {"RichModelSummary", "RichProgressBar", "Callback", "Checkpoint", "ProgressBar", "BatchSizeFinder"}


def outcome(name, strategy=None):
    """The weights, the second epoch's checkpoint and a fit resumed from it; and what else was seen."""
    folder = tempfile.mkdtemp(dir=".")

    def trained(folder, **options):
        callback = CALLBACKS[name]()
        saver = stock.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        shows = isinstance(callback, stock.ProgressBar)
        logged = {"logger": KeepsSamples(folder), "log_every_n_steps": 1} if "Monitor" in name else {}
        trainer = trainer_for(
            strategy,
            callbacks=[callback, saver],
            enable_checkpointing=True,
            enable_progress_bar=shows,
            **logged,
        )
        trainer.fit(model := Net(), loader(trainer, 2), loader(trainer, 1), **options)
        return trainer, saver, model

    trainer, saver, model = trained(folder)
    found = {"weights": model.state_dict(), "metrics": {"held_out": trainer.callback_metrics["held_out"]}}
    found["checkpoint"] = saved(path := f"{saver.dirpath}/epoch=1.ckpt")
    if name in RESUMED:
        found["resumed"] = trained(folder, ckpt_path=path)[2].state_dict()
    if name == "BasePredictionWriter":
        trainer.predict(model, loader(trainer, 1))
        found["written"] = {"rows": model.written} if trainer.is_global_zero else {}
    if name == "ThroughputMonitor" and trainer.is_global_zero:
        found["samples"] = {
            "all": torch.tensor(trainer.logger.samples * getattr(trainer.logger, "copies", 1))
        }
    return found, model.held


_plain = functools.cache(outcome)


def assert_plain(name, *outcomes):
    expected, _ = _plain(name)
    for at, (found, _) in enumerate(outcomes):
        for part in expected.keys() - ({"written", "samples"} if at else set()):
            assert found[part].keys() == expected[part].keys(), part
            assert_has(found[part], expected[part])
    assert min(held for _, held in outcomes) < 0.9
