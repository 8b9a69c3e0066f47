"""Training scripts that the profiler has advice for, and a way to follow it as it is printed."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from perfkit.measure import step_clock
from perfkit.profiler import fit_clock
from tests.support.profiling import FakeTime, make_trainer

FAKE, CPU_TIME = FakeTime(), SimpleNamespace(perf_counter=time.process_time)


def layers(count, width, *after):
    return nn.Sequential(*(part for _ in range(count) for part in (nn.Linear(width, width), *after)))


def adapted():
    """A small trained layer under a frozen base, as in LoRA."""
    return nn.Sequential(nn.Linear(32, 1024), layers(9, 1024).requires_grad_(False))


def nothing():
    pass


@dataclass(frozen=True)
class Case:
    """A training script, with a dictionary of arguments for each call that advice may name."""

    net: Callable = lambda: nn.Linear(32, 1)
    sample: tuple = (32,)
    loss: Callable = torch.mean
    batches: int = 4
    DataLoader: dict = field(default_factory=lambda: {"batch_size": 2})
    Trainer: dict = field(default_factory=dict)
    Adam: dict = field(default_factory=dict)
    ModelCheckpoint: dict | None = None
    validation: dict | None = None  # its loader's arguments
    callbacks: Callable = list
    edit: str = ""  # runs on the model
    in_fetch: Callable = nothing
    in_step: Callable = nothing
    in_validation: Callable = nothing
    in_saving: Callable = nothing
    clock: object = time


class Model(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.net = case, case.net()

    def training_step(self, batch, batch_idx):
        self.case.in_step()
        output = self.net(batch)
        return self.case.loss(output[0] if isinstance(output, tuple) else output)

    def validation_step(self, batch, batch_idx):
        self.case.in_validation()
        self.net(batch)

    def on_save_checkpoint(self, checkpoint):
        self.case.in_saving()

    def configure_optimizers(self):
        return torch.optim.Adam([it for it in self.parameters() if it.requires_grad], 1e-6, **self.case.Adam)


def run(case, *extra, data=None):
    def loader(batches, options):
        def collate(rows):
            case.in_fetch()
            return sample.expand(len(rows), *case.sample).clone()

        return DataLoader(range(batches * options["batch_size"]), collate_fn=collate, **options)

    model, profiler, sample = Model(case), perfkit.StepProfiler(), torch.randn(case.sample)
    exec(case.edit, {"model": model})
    savers = [] if case.ModelCheckpoint is None else [pl.callbacks.ModelCheckpoint(**case.ModelCheckpoint)]
    options = {"enable_checkpointing": bool(savers), "num_sanity_val_steps": 0} | case.Trainer
    trainer = make_trainer(profiler, *savers, *case.callbacks(), *extra, logger=False, **options)
    with pytest.MonkeyPatch.context() as patch:
        for module in (step_clock, fit_clock):
            patch.setattr(module, "time", case.clock)
        data = loader(case.batches, case.DataLoader) if data is None else data
        trainer.fit(model, data, case.validation and loader(1, case.validation))
    return profiler


def advice_on(topic, profiler):
    """The line and the gain, or None. The finding itself must be there."""
    (advice,) = (finding.advice for finding in profiler._profile.findings if finding.topic == topic)
    found = re.match(r"`(.+?)` would save about ([\d,.]+) (ms|s|MiB) ", advice)
    return found and (found[1], float(found[2].replace(",", "")))


def following(case, line, report):
    if line.startswith("perfkit."):
        return replace(case, callbacks=lambda: [eval(line)])
    if line.startswith("for "):
        precision = re.search(r'give the Trainer precision="(.+?)"', report)
        return replace(case, edit=line, Trainer={"precision": precision[1]} if precision else case.Trainer)
    name, arguments = re.fullmatch(r"(?:torch\.optim\.)?(\w+)(\(.*\))", line).groups()
    name = "validation" if "for the validation loader" in report else name
    return replace(case, **{name: getattr(case, name) | eval(f"dict{arguments}")})


DEEP = Case(lambda: layers(1, 16).extend(nn.Tanh() for _ in range(18)), (16384, 16))
LANGUAGE = Case(
    lambda: layers(2, 16).append(nn.Linear(16, 4096)),
    (96, 16),
    lambda logits: nn.functional.cross_entropy(logits.flatten(0, 1), torch.arange(8 * 96)),
    DataLoader={"batch_size": 8},
)
FINE_TUNING = Case(lambda: layers(9, 1024), (1024,), Adam={"fused": True})
FORECASTER = Case(lambda: nn.LSTM(8, 64, 2, batch_first=True), (128, 8), DataLoader={"batch_size": 32})
LORA = Case(adapted, Trainer={"precision": "bf16-mixed"})
LOADING = Case(batches=16, in_fetch=lambda: time.sleep(0.02), in_step=lambda: time.sleep(0.03))
WIDE = Case(lambda: layers(3, 1024), (1024,), batches=11, clock=CPU_TIME)
PRODUCTS = Case(lambda: layers(2, 512), (512, 512), batches=11, clock=CPU_TIME)
TIMED = Case(batches=8, in_step=lambda: FAKE.spend(10), Trainer={"max_epochs": 3}, clock=FAKE)
VALIDATING = replace(TIMED, validation={"batch_size": 1}, in_validation=lambda: FAKE.spend(900))
SAVING = replace(TIMED, ModelCheckpoint={}, in_saving=lambda: FAKE.spend(900))
RECOMPUTING = Case(
    lambda: layers(8, 256, nn.ReLU()),
    (512, 256),
    batches=14,
    callbacks=lambda: [perfkit.ActivationCheckpointing("min")],
    clock=CPU_TIME,
)

# The finding and the script, where the advice shortens the step. The CPU must have bf16 for "compute".
FASTER = {"data": LOADING, "optimizer": WIDE, "compute": PRODUCTS, "recompute": RECOMPUTING}


def predicted_and_gained(topic, case, figure):
    """Follows the advice, after which it must be gone. Returns None if there was none."""
    before = run(case)
    if (advice := advice_on(topic, before)) is None:
        return None
    line, predicted = advice
    after = run(following(case, line, before.report()))
    assert line not in after.report()
    return predicted, before.summary[f"summary/{figure}"] - after.summary[f"summary/{figure}"]
