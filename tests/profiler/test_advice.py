"""Each piece of advice is followed as it is printed, and gains what it predicts."""

import re
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import perfkit
from perfkit.formats.sizes import parse_size
from perfkit.profiler.advice.probes import has_fast_bf16
from tests.profiler.advice_cases import (
    DEEP,
    FAKE,
    FASTER,
    FINE_TUNING,
    FORECASTER,
    LANGUAGE,
    LORA,
    SAVING,
    TIMED,
    VALIDATING,
    WIDE,
    Case,
    adapted,
    advice_on,
    following,
    predicted_and_gained,
    run,
)

pytestmark = pytest.mark.slow

needs_bf16 = pytest.mark.skipif(not has_fast_bf16(torch.device("cpu")), reason="this processor emulates bf16")

FOLLOWED = [  # the finding, the script, and the figure that falls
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
    predicted, gain = predicted_and_gained(topic, case, figure)
    assert gain == pytest.approx(predicted, rel=0.25)


@pytest.mark.parametrize(
    "topic", ["data", "optimizer", pytest.param("compute", marks=needs_bf16), "recompute"]
)
def test_advice_for_speed_can_be_followed(topic):
    """benchmarks/advice_gains.py times what it gains. Other work on the machine can hide a finding."""
    assert any(predicted_and_gained(topic, FASTER[topic], "step_ms") for _ in range(4))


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
