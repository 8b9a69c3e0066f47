"""The profiler rules out none of `MemoryBudget`'s techniques, and its figures stay right under each."""

import base64
import importlib
import re

import pytest
import pytorch_lightning as pl
import torch

from perfkit import MemoryBudget, StepProfiler
from perfkit.formats.sizes import MIB
from perfkit.measure import step_clock
from tests.support import whole_peak
from tests.support.budgets import QUIET, loader
from tests.support.profiling import FakeTime


def fit(make_job, batches, *callbacks, logger=False):
    torch.manual_seed(0)
    profiler, options = StepProfiler(), {**QUIET, "accelerator": "cpu", "max_epochs": 1, "logger": logger}
    pl.Trainer(callbacks=[profiler, *callbacks], **options).fit(make_job(), loader(batches))
    return profiler


def under(share, technique, make_job, batches, **options):
    """Returns a plain fit's figures, those under that share of its peak, and the plan."""
    plain = fit(make_job, batches)
    budget = MemoryBudget(int(share * plain.summary["summary/peak_mib"] * MIB))
    lean = fit(make_job, batches, budget, **options)
    assert (
        technique in budget.plan.techniques and figures_of(lean)["peak_mib"] * MIB <= budget.plan.limit_bytes
    )
    return figures_of(plain), figures_of(lean), budget.plan


def figures_of(profiler):
    figures = {key.removeprefix("summary/"): value for key, value in profiler.summary.items()}
    kept = sum(cost.kept_bytes for cost in profiler._profile.modules) / MIB
    return figures | {"kept_mib": kept, "flops": figures["tflops"] * figures["step_ms"]}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(step_clock, "time", fake := FakeTime())
    return fake


def timed(job, clock):
    """Returns the job, with a backward pass that takes 1 ms for each row."""

    class Spends(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            clock.spend(len(gradient))
            return gradient

    def make():
        made = job()
        layer = next(module for module in made.modules() if isinstance(module, torch.nn.Linear))
        layer.register_forward_hook(lambda layer, inputs, output: Spends.apply(output))
        return made

    return make


def test_micro_batches_count_their_backward_as_backward_and_keep_one_at_a_time(clock, tmp_path):
    job, logger = whole_peak.Forecaster, pl.loggers.CSVLogger(tmp_path, version=0, name="")
    plain, lean, plan = under(
        0.4, "microbatches", timed(job, clock), whole_peak.batches_of(job, 9), logger=logger
    )
    assert lean["backward_ms"] == pytest.approx(plain["backward_ms"]) == 32 and lean["forward_ms"] == 0
    assert lean["kept_mib"] == pytest.approx(plain["kept_mib"] * plan.mix.microbatch_rows / 32, rel=0.15)
    assert lean["flops"] == pytest.approx(plain["flops"], rel=0.05) and lean["samples"] == plain["samples"]

    (picture,), (page,) = (list(tmp_path.rglob(name)) for name in ("memory.svg", "report.html"))
    html = page.read_text("utf-8")
    assert picture.read_bytes() in map(base64.b64decode, re.findall(r"base64,([^\"]+)", html))
    assert "<h2>Memory plan</h2>" in html and plan.notes and all(note in html for note in plan.notes)


def test_updates_in_backward_are_the_optimizers_time_and_no_activations(clock, monkeypatch):
    module = importlib.import_module("torch.optim.adam")

    def adam(weights, *args, update=module.adam, **kwargs):
        clock.spend(sum(weight.numel() for weight in weights) / 1e4)
        update(weights, *args, **kwargs)

    monkeypatch.setattr(module, "adam", adam)
    job = whole_peak.Weights
    plain, lean, _ = under(0.88, "step_in_backward", timed(job, clock), whole_peak.batches_of(job, 9))
    assert lean["optimizer_ms"] == pytest.approx(plain["optimizer_ms"]) and plain["optimizer_ms"] > 70
    assert (
        lean["backward_ms"] == pytest.approx(24) and lean["activation_mib"] <= plain["activation_mib"] * 1.01
    )


def test_logits_that_are_computed_again_count_as_recompute_and_not_as_operations():
    job = whole_peak.Words
    plain, lean, plan = under(0.35, "tiled_loss", job, whole_peak.batches_of(job, 9))
    assert plan.mix.tiled_loss.includes_projection and lean["recompute_ms"] > 0
    assert lean["flops"] == pytest.approx(plain["flops"], rel=0.08)
