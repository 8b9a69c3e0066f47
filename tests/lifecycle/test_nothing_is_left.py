"""After `fit`, also one that raised, the process and the model are as plain training leaves them."""

import copy
import gc
import logging
import os
import pickle
import random
import signal
import sys
import threading

import matplotlib
import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from perfkit import mlflow_logger
from tests.lifecycle.support import WithData, assert_they_acted, full_trainer, plain_trainer
from tests.support.profiling import same_weights
from tests.support.tracking import ready_store

pytestmark = pytest.mark.slow
PATCHABLE = [torch, torch.Tensor, torch.autograd, torch.nn.functional, torch.nn.Module, torch.linalg]
PATCHABLE += [torch.distributed, torch.optim.Optimizer, torch.autograd.Function, pl.LightningModule]


def process_state():
    hooks = {name: it for owner in (module_hooks, optimizer_hooks) for name, it in vars(owner).items()}
    return {
        "functions": [{k: id(v) for k, v in vars(owner).items() if callable(v)} for owner in PATCHABLE],
        "global hooks": {name: dict(it) for name, it in hooks.items() if name.startswith("_global_") and it},
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(False),
        "profilers": (torch.autograd._profiler_enabled(), sys.getprofile(), sys.gettrace()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "compiler": (torch._functorch.config.save_config(), torch._dynamo.config.save_config()),
        "threads": set(threading.enumerate()),
        "children": {child.pid for child in psutil.Process().children()},
        "open files": {file.path for file in psutil.Process().open_files() if os.getcwd() in file.path},
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "collector": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
        "logging": (logging.root.level, list(logging.root.handlers), logging.getLogger("mlflow").level),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    }


def model_state(model, trainer):
    def hooks(owner):
        return {name: len(it) for name, it in vars(owner).items() if "hooks" in name and isinstance(it, dict)}

    def of_weight(weight):
        attached = weight._backward_hooks, weight._post_accumulate_grad_hooks
        return type(weight), sorted(vars(weight)), [len(it or ()) for it in attached]

    return {
        "modules": [(type(module), sorted(vars(module)), hooks(module)) for module in model.modules()],
        "weights": [of_weight(weight) for weight in model.parameters()],
        "optimizers": [(sorted(vars(optimizer)), hooks(optimizer)) for optimizer in trainer.optimizers],
    }


class Failing(WithData):
    def __init__(self, place, step):
        super().__init__()
        self.failure = place, step

    def fail(self, place):
        if (place, self.global_step) == self.failure:
            raise ZeroDivisionError

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        loss.register_hook(lambda gradient: self.fail("backward"))
        self.fail("forward")
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.fail("optimizer")


@pytest.mark.parametrize(
    ("place", "step"), [(None, 0), ("forward", 0), ("backward", 1), ("backward", 5), ("optimizer", 6)]
)
def test_with_every_callback(place, step):
    def outcome(trainer):
        model = Failing(place, step)
        try:
            trainer.fit(model)
        except ZeroDivisionError:
            assert place
        else:
            assert not place
        return model, process_state() | model_state(model, trainer)

    logs = (
        {"logger": mlflow_logger("left", tracking_uri=ready_store().uri)}
        if place in (None, "optimizer")
        else {}
    )
    trainer = full_trainer(**logs)
    plain, expected = outcome(plain_trainer())
    model, found = outcome(trainer)
    # Loading torch's modules on first use adds functions, and some of the test run's threads may end.
    for before, after in zip(expected.pop("functions"), found.pop("functions"), strict=True):
        assert before.items() <= after.items()
    for kind in ("threads", "children"):
        assert found.pop(kind) <= expected.pop(kind), kind
    assert [kind for kind in expected if found[kind] != expected[kind]] == []

    assert same_weights(pickle.loads(pickle.dumps(model)), plain) and same_weights(
        copy.deepcopy(model), plain
    )
    pickle.loads(pickle.dumps((trainer.callbacks, trainer.logger)))
    if not place:
        assert_they_acted(trainer)
