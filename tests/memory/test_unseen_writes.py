"""Writes that no Python call announces: a C++ extension's, and those through an old address."""

import ctypes
import functools
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn

from perfkit import ActivationCheckpointing, PerfkitError, PerfkitWarning
from perfkit._torch.extensions import extension_names
from tests.memory.test_raw_access import Edited
from tests.support.budgets import WIDTH, Task, assert_same_training, rows, train, unmeasured


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    headers, compiler = sysconfig.get_path("include"), shutil.which("cc")
    if not (compiler and sys.platform == "linux" and Path(headers, "Python.h").exists()):
        pytest.skip("needs a C compiler and Python's headers")
    library = tmp_path_factory.mktemp("extension") / "writing_extension.so"
    linking = [f"-L{Path(torch.__file__).parent / 'lib'}", "-Wl,--no-as-needed", "-ltorch_python"]
    source = Path(__file__).with_name("extension.c")
    subprocess.run(
        [compiler, "-shared", "-fPIC", f"-I{headers}", source, "-o", library, *linking], check=True
    )
    spec = importlib.util.spec_from_file_location("writing_extension", library)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def write(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "writing_extension", built)
    assert "writing_extension" in extension_names()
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


def in_inference_mode(write, hidden):
    with torch.inference_mode():
        write(hidden)
    return hidden.sin()


EDITS = [before_it_is_read, after_it_was_read, after_autograd_saved_it, into_a_kept_input]
EDITS += [in_a_custom_function, in_inference_mode]


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_an_extension_may_write_from_any_step_on(write, edit, first_step):
    batches, make = rows(5, 256), lambda: Edited(lambda hidden: edit(write, hidden), first_step)
    plain, planned = train(make, batches), train(make, batches, ActivationCheckpointing("min"))
    assert_same_training(planned, plain)
    assert planned.activations[-1] < 0.9 * plain.activations[-1]


def assert_same_from_step_3(edit):
    batches, make = rows(5, 256), lambda: Edited(edit, 3)
    planned = train(make, batches, ActivationCheckpointing("min"))
    assert_same_training(planned, train(make, batches))


@pytest.mark.parametrize("edit", [before_it_is_read, in_a_custom_function])
def test_an_extension_may_be_imported_in_the_step_in_which_it_writes(built, monkeypatch, edit):
    monkeypatch.syspath_prepend(Path(built.__file__).parent)
    assert not extension_names()
    try:
        assert_same_from_step_3(
            lambda hidden: edit(lambda x: __import__("writing_extension").zero_start(x), hidden)
        )
    finally:
        sys.modules.pop("writing_extension", None)


@pytest.mark.parametrize("schema", ["(Tensor _0) -> int", "(Tensor out) -> ()"])
def test_an_op_may_write_if_its_schema_was_inferred_or_it_returns_nothing(schema):
    """`m.def("zero", &zero)` in C++ gives the first schema, which cannot say what is written."""

    def zero(tensor):
        tensor.data[0] = 0
        return 0 if "int" in schema else None

    with torch.library._scoped_library("perfkit_test_inferred", "DEF") as library:
        library.define("zero" + schema)
        library.impl("zero", zero, "CPU")
        assert_same_from_step_3(lambda x: before_it_is_read(torch.ops.perfkit_test_inferred.zero, x))


@pytest.mark.slow
def test_an_extension_may_be_called_by_a_partial_or_by_map(built, write):
    early = functools.partial(write)
    ways = early, lambda x: functools.partial(built.zero_start)(x), lambda x: list(map(built.zero_start, [x]))
    for way in ways:
        assert_same_from_step_3(functools.partial(after_autograd_saved_it, way))
        assert_same_from_step_3(functools.partial(before_it_is_read, way))
    assert early.func is write is built.zero_start


def test_a_checked_step_runs_again_after_a_write_that_python_does_not_report(write):
    """The `partial` is made in the step, from a function that a closure holds."""

    def task():
        return Edited(lambda hidden: before_it_is_read(functools.partial(write), hidden), 0)

    with pytest.warns(PerfkitWarning, match=r"differed\. It is kept, and the batch runs again"):
        planned = unmeasured(task, rows(3, 256), ActivationCheckpointing("min"))
    assert_same_training(planned, unmeasured(task, rows(3, 256)))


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


def test_an_extensions_call_does_not_hide_a_write_through_an_old_address(write):
    def writer_of(weight):
        through_its_address = through_an_address(weight)
        return lambda: write(torch.ones(64)) or through_its_address()

    with pytest.raises(PerfkitError, match="taken before the step"):
        unmeasured(lambda: WritesWeights(writer_of), rows(5), ActivationCheckpointing("min"))


def test_a_weight_whose_address_is_held_stays_there_when_an_extension_writes_it(write):
    class HoldsAddresses(WritesWeights):
        def on_train_start(self):
            self.addresses = [weight.data_ptr() for weight in self.parameters()]

    run = unmeasured(
        lambda: HoldsAddresses(lambda w: lambda: write(w)), rows(5), ActivationCheckpointing("min")
    )
    assert [weight.data_ptr() for weight in run.task.parameters()] == run.task.addresses


def test_a_small_weight_may_be_written_through_an_array_from_before_fit():
    assert_replays_exactly(lambda: WritesWeights(through_an_array))


@pytest.mark.parametrize(
    ("way", "width"), [(through_an_array, 1024), (through_an_address, 1024), (through_an_address, WIDTH)]
)
def test_any_other_such_write_is_refused_before_the_optimizer_steps(way, width):
    tasks = []
    with pytest.raises(PerfkitError, match="taken before the step"):
        unmeasured(
            lambda: tasks.append(WritesWeights(way, width)) or tasks[0],
            rows(5),
            ActivationCheckpointing("min"),
        )
    assert tasks[0].trainer.global_step == 3
