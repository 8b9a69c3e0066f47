"""Writes that no Python call announces: a C++ extension's, and those through an old address."""

import ctypes
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn

from perfkit import ActivationCheckpointing, PerfkitError
from perfkit._torch.extensions import extension_names
from tests.memory.test_raw_access import Edited
from tests.support.budgets import WIDTH, Task, assert_same_training, rows, train


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    headers, compiler = sysconfig.get_path("include"), shutil.which("cc")
    if not (compiler and sys.platform == "linux" and Path(headers, "Python.h").exists()):
        pytest.skip("needs a C compiler and Python's headers")
    library = tmp_path_factory.mktemp("extension") / "kernels.so"
    linking = [f"-L{Path(torch.__file__).parent / 'lib'}", "-Wl,--no-as-needed", "-ltorch_python"]
    source = Path(__file__).with_name("extension.c")
    subprocess.run(
        [compiler, "-shared", "-fPIC", f"-I{headers}", source, "-o", library, *linking], check=True
    )
    spec = importlib.util.spec_from_file_location("kernels", library)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def write(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", built)
    assert "kernels" in extension_names()
    return built.zero_start


def before_it_is_read(write, hidden):
    write(hidden)
    return hidden.sin()


def after_it_was_read(write, hidden):
    doubled = hidden * 2
    write(hidden)
    return doubled.sin() + hidden


def after_autograd_saved_it(write, hidden):
    result = hidden.sin()
    write(hidden)
    return result


def into_a_kept_input(write, hidden):
    kept = hidden.cumsum(1)  # It is never replayed.
    doubled = kept * 2
    write(kept)
    return doubled.sin()


def in_a_custom_function(write, hidden):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: write(x) or x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    return Kernel.apply(hidden).sin() + hidden.cos()


EDITS = before_it_is_read, after_it_was_read, after_autograd_saved_it, into_a_kept_input, in_a_custom_function


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_an_extension_may_write_from_any_step_on(write, edit, first_step):
    batches, make = rows(5, 256), lambda: Edited(lambda hidden: edit(write, hidden), first_step)
    plain, planned = train(make, batches), train(make, batches, ActivationCheckpointing("min"))
    assert_same_training(planned, plain)
    assert planned.activations[-1] < 0.9 * plain.activations[-1]


class WritesWeights(Task):
    """From step 3 on, it writes each weight after forward has read it."""

    def __init__(self, writer_of, width=WIDTH):
        pairs = ([nn.Linear(WIDTH, width), nn.Tanh(), nn.Linear(width, WIDTH), nn.Tanh()] for _ in range(4))
        super().__init__(nn.Sequential(*(layer for pair in pairs for layer in pair)))
        self.writers = [writer_of(layer.weight) for layer in self.model[::2]]

    def training_step(self, x, batch_idx):
        loss = super().training_step(x, batch_idx)
        for writer in self.writers if batch_idx >= 3 else ():
            writer()
        return loss


def through_an_array(weight):
    array = weight.detach().numpy()
    return lambda: array.__setitem__((-1, -1), 0.5)


def through_an_address(weight):
    address = weight.data_ptr()
    return lambda: ctypes.memset(address + 64, 0, 4)


def assert_replays_exactly(make):
    planned = train(make, rows(5), ActivationCheckpointing("min"))
    assert_same_training(planned, train(make, rows(5)))
    assert any(key.endswith("addmm#0") for key in planned.callback.plan.recompute)


def test_an_extension_may_write_a_weight(write):
    assert_replays_exactly(lambda: WritesWeights(lambda weight: lambda: write(weight)))


def test_a_small_weight_may_be_written_through_an_array_from_before_fit():
    assert_replays_exactly(lambda: WritesWeights(through_an_array))


@pytest.mark.parametrize(
    ("way", "width"), [(through_an_array, 1024), (through_an_address, 1024), (through_an_address, WIDTH)]
)
def test_any_other_such_write_is_refused_before_the_optimizer_steps(way, width):
    tasks = []
    with pytest.raises(PerfkitError, match="taken before the step"):
        train(
            lambda: tasks.append(WritesWeights(way, width)) or tasks[0],
            rows(5),
            ActivationCheckpointing("min"),
        )
    assert tasks[0].trainer.global_step == 3
