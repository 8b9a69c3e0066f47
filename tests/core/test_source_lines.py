"""A refusal names the file and line of the code that caused it, also inside a library."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from perfkit import PerfkitError, PlacementStrategy
from perfkit.core.source_lines import refuse_call, refuse_code
from perfkit.layer_parallel.runtime.rank_sync import divergence_error
from perfkit.pipeline.runtime.collectives import collective_error
from tests.support.profiling import Regression, fit

LIBRARY = """import itertools

CALLS = itertools.count(1)

def scaled(loss):
    loss = loss + 1
    return loss * next(CALLS)

def call(function):
    return function()
"""


@pytest.fixture
def library():
    (path := Path("site-packages/augment.py")).parent.mkdir()
    path.write_text(LIBRARY)
    return runpy.run_path(str(path), run_name="augment")


def test_a_call_in_a_library_comes_with_the_users_line(library):
    class Refused(Regression):
        def training_step(self, batch, batch_idx):
            raise library["call"](functools.partial(refuse_call, "No."))

    line = Refused.training_step.__code__.co_firstlineno + 1
    with pytest.raises(PerfkitError) as caught:
        fit(model=Refused())
    assert str(caught.value) == (
        f"No. The call is at site-packages/augment.py:10, in call, called from {__file__}:{line}, "
        "in training_step."
    )


def test_the_call_of_fit_is_never_blamed():
    model = Regression()
    model.on_train_epoch_start = functools.partial((seen := []).extend, map(refuse_call, ["No."]))
    fit(model=model, max_steps=1)
    assert list(map(str, seen)) == ["No."]


def test_a_hook_is_named_by_its_definition_if_it_has_one(library):
    assert str(refuse_code(functools.partial(library["call"]), "No.")).endswith("augment.py:9.")
    assert str(refuse_code(torch.add, "No.")) == "No."


def test_dry_runs_that_differ_name_the_first_line_that_does(library):
    model = Regression()
    model.loss = lambda batch: library["scaled"](model.net(batch[0]).mean())
    with pytest.raises(PerfkitError, match=r"first differ at site-packages/augment\.py:7, in scaled, called"):
        fit(model=model, strategy=PlacementStrategy())


def test_the_strategies_refusals_name_the_line(library):
    ranks = SimpleNamespace(all_gather_object=lambda doing: [doing, "ended its step"])
    for refuse in (
        functools.partial(collective_error, "irecv"),
        functools.partial(divergence_error, ranks, "ran"),
    ):
        assert "The call is at site-packages/augment.py:10" in str(library["call"](refuse))
