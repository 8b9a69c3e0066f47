"""Each piece of advice is followed as it is printed, and gains what it predicts."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import perfkit
from perfkit.formats.sizes import parse_size
from perfkit.measure import step_clock
from perfkit.profiler import fit_clock
from perfkit.profiler.advice.probes import has_fast_bf16
from tests.support.profiling import FakeTime, make_trainer

pytestmark = pytest.mark.slow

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
needs_bf16 = pytest.mark.skipif(not has_fast_bf16(torch.device("cpu")), reason="this processor emulates bf16")

FOLLOWED = [  # the finding, the script, and the figure that falls
    pytest.param("data", LOADING, "step_ms", marks=pytest.mark.slow),
    ("optimizer", WIDE, "step_ms"),
    pytest.param("compute", PRODUCTS, "step_ms", marks=needs_bf16),
    ("recompute", RECOMPUTING, "step_ms"),
    ("activations", DEEP, "peak_mib"),
    ("activations", LANGUAGE, "peak_mib"),
    ("activations", FORECASTER, "peak_mib"),
    ("gradients", FINE_TUNING, "peak_mib"),
    ("frozen", LORA, "peak_mib"),
    pytest.param("frozen", Case(adapted), "peak_mib", marks=needs_bf16),
    ("validation_memory", Case(sample=(8192, 32), validation={"batch_size": 16}), "validation_peak_mib"),
    ("validation", VALIDATING, "validation_s"),
    ("validation", replace(VALIDATING, Trainer={"val_check_interval": 2}), "validation_s"),
    ("saving", SAVING, "saving_s"),
    ("saving", replace(SAVING, ModelCheckpoint={"every_n_train_steps": 4}), "saving_s"),
]


@pytest.mark.parametrize(("topic", "case", "figure"), FOLLOWED)
def test_the_gain_is_within_a_quarter_of_the_prediction(topic, case, figure):
    for _ in range(4 if figure == "step_ms" else 1):  # Other work on the machine can spoil a time.
        before = run(case)
        if (advice := advice_on(topic, before)) is None:
            continue
        line, predicted = advice
        after = run(following(case, line, before.report()))
        gain = before.summary[f"summary/{figure}"] - after.summary[f"summary/{figure}"]
        if gain == pytest.approx(predicted, rel=0.25):
            break
    assert gain == pytest.approx(predicted, rel=0.25)
    assert line not in after.report()


ONE_ROW = {"DataLoader": {"batch_size": 1}, "batches": 3}  # which micro-batches cannot divide
RULED_OUT = {
    "bf16 is on": ("compute", replace(TIMED, Trainer={"precision": "bf16-mixed"})),
    "an LSTM is one kernel": ("activations", replace(FORECASTER, sample=(4096, 8), **ONE_ROW)),
    "a GRU writes in place": ("activations", Case(lambda: nn.GRU(8, 64, 4), (6144, 8), **ONE_ROW)),
    "the activations are in use at once": (
        "activations",
        Case(lambda: nn.Sequential(nn.Linear(16, 128), *[nn.Tanh()] * 3), (32768, 16), **ONE_ROW),
    ),
    "samples meet in a batch norm": (
        "activations",
        replace(FORECASTER, net=lambda: nn.Sequential(nn.BatchNorm1d(128), FORECASTER.net())),
    ),
    "clipping needs every gradient": (
        "gradients",
        replace(FINE_TUNING, batches=3, Trainer={"gradient_clip_val": 1}),
    ),
    "there is a budget": (
        "activations",
        replace(FORECASTER, batches=3, callbacks=lambda: [perfkit.MemoryBudget("1GiB")]),
    ),
    "the batch is 1": (
        "validation_memory",
        Case(validation={"batch_size": 1}, in_validation=lambda: torch.ones(2**20)),
    ),
    "a monitor needs each checkpoint": (
        "saving",
        replace(SAVING, ModelCheckpoint={"monitor": "step", "mode": "max"}),
    ),
    "the last epoch would go unsaved": ("saving", replace(SAVING, Trainer={"max_epochs": 1})),
    "Lightning would refuse to clip": (
        "optimizer",
        replace(WIDE, batches=2, Trainer={"precision": "bf16-mixed", "gradient_clip_val": 1}),
    ),
}


@pytest.mark.parametrize("reason", RULED_OUT)
def test_advice_that_cannot_be_followed_is_left_out(reason):
    topic, case = RULED_OUT[reason]
    assert advice_on(topic, run(case)) is None


def test_workers_are_not_advised_for_an_iterable_which_each_would_repeat():
    class Stream(IterableDataset):
        def __iter__(self):
            return (FAKE.spend(10) or torch.ones(32) for _ in range(8))

    assert advice_on("data", run(TIMED, data=DataLoader(Stream()))) is None


def test_a_frozen_teacher_that_is_updated_keeps_its_precision():
    class Averages(pl.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            model.net[1][0].weight.data.mul_(0.999)

    assert "bfloat16" not in run(replace(LORA, batches=2), Averages()).report()


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        (replace(LORA, DataLoader={"batch_size": 1}), "for p in"),
        (replace(DEEP, sample=(2048, 16)), "DataLoader"),
    ],
)
def test_a_refused_budget_gives_the_remedy_that_applies(case, remedy):
    def refusal(case):
        with pytest.raises(perfkit.BudgetError) as caught:
            run(case, perfkit.ActivationCheckpointing(max_memory="4KiB"))
        return caught.value

    error = refusal(case)
    ((line, size),) = re.findall(r"`(.+?)` would save about ([\d.]+ .iB)", str(error))
    assert line.startswith(remedy) and not (case.net is adapted and "LoRA" in str(error))
    gain = error.least_bytes - refusal(following(case, line, str(error))).least_bytes
    assert gain == pytest.approx(parse_size(size, "gain"), rel=0.25)
