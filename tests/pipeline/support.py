"""Trains a model in a pipeline or in one process, and runs many cases in one launch of the ranks."""

import functools
import logging
import os
import traceback
import warnings
from dataclasses import dataclass, field

import pytest
from pytorch_lightning import Callback, Trainer, seed_everything
from torch.utils.data import DataLoader

import perfkit
from perfkit.errors import PerfkitWarning
from tests.support.ranks import on_ranks

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass
class Result:
    weights: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)  # before the last optimizer step
    held: set = field(default_factory=set)
    with_state: set = field(default_factory=set)
    metrics: list = field(default_factory=list)  # after each batch
    warnings: list = field(default_factory=list)
    split: list | None = None


class Watch(Callback):
    def __init__(self, result):
        self.result = result

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.result.gradients = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.result.held = {n for n, p in model.named_parameters() if p.untyped_storage().nbytes()}
        self.result.with_state = {n for n, p in model.named_parameters() if p in trainer.optimizers[0].state}
        self.result.metrics.append({name: value.clone() for name, value in trainer.callback_metrics.items()})


def ranks():
    return int(os.environ["WORLD_SIZE"])


def make(kind, accumulates=None):
    seed_everything(0, verbose=False)
    model = kind()
    model.accumulates = accumulates
    return model, DataLoader(model.data(), batch_size=model.batch_size, shuffle=True)


def trainer_for(strategy=None, **options):
    options = {**QUIET, "accelerator": "cpu", "precision": "64-true", "max_epochs": 2, **options}
    if "devices" not in options:
        options["devices"] = ranks() if strategy else 1
    return Trainer(strategy=strategy or "auto", **options)


def fit(model, loader, strategy=None, callbacks=(), ckpt_path=None, validation=None, **options):
    result = Result()
    trainer = trainer_for(strategy, callbacks=[Watch(result), *callbacks], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, loader, validation, ckpt_path=ckpt_path)
    result.warnings = [str(warning.message) for warning in caught if warning.category is PerfkitWarning]
    result.weights = {name: value.clone() for name, value in model.state_dict().items()}
    result.split = getattr(strategy, "plan", None) and strategy.plan.split
    return result


def piped(kind, split="auto", microbatches=4, schedule="1f1b", split_batch=None, **options):
    strategy = perfkit.PipelineStrategy(
        split, microbatches=microbatches, schedule=schedule, split_batch=split_batch, timeout=60
    )
    return fit(*make(kind), strategy, **options)


def plain(kind, microbatches=None, **options):
    return fit(*make(kind, microbatches), **options)


def refusal(action, *args, **kwargs):
    with pytest.raises(perfkit.PerfkitError) as caught:
        action(*args, **kwargs)
    return str(caught.value)


def assert_close(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys()
    largest = max(float(tensor.abs().max()) for tensor in expected.values() if tensor.is_floating_point())
    for name, tensor in expected.items():
        scale = max(float(tensor.abs().max()), largest * 1e-5)  # Some gradients are zero but for rounding.
        assert float((found[name] - tensor).abs().max()) <= tolerance * scale, name


def assert_matches(results, expected, tolerance=1e-9):
    """Every rank ends with the plain weights, and the ranks' gradients together are the plain ones."""
    for result in results:
        assert_close(result.weights, expected.weights, tolerance)
        assert result.with_state <= result.held >= result.gradients.keys()
    for order in (results, results[::-1]):  # A tied weight's is right on each of its holders.
        gradients = {name: value for result in order for name, value in result.gradients.items()}
        assert_close(gradients, expected.gradients, tolerance)
    assert any(result.held < expected.held for result in results)


def _run_cases(cases):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    outcomes = {}
    for name, case in cases.items():
        try:
            outcomes[name] = True, case()
        except BaseException:
            outcomes[name] = False, traceback.format_exc()
    return outcomes


class Launch:
    """`@launch.case` registers a function for the ranks. Calling it then gives each rank's result."""

    def __init__(self, count):
        self.count, self.cases, self.outcomes = count, {}, None

    def add(self, name, function, *args, **kwargs):
        self.cases[name] = functools.partial(function, *args, **kwargs)

    def case(self, function):
        self.add(function.__name__, function)
        return function

    def __getitem__(self, name):
        name = getattr(name, "__name__", name)
        if self.outcomes is None:
            self.outcomes = []
            self.outcomes = on_ranks(self.count, _run_cases, self.cases, seconds=400)
        assert self.outcomes, "the launch failed"
        for rank, outcomes in enumerate(self.outcomes):
            assert outcomes[name][0], f"rank {rank}:\n{outcomes[name][1]}"
        return [outcomes[name][1] for outcomes in self.outcomes]
