"""Where a library trains with copies of its arguments, the user's own objects lead to the results."""

import copy
import pickle
import warnings

import pytest

from perfkit import ActivationCheckpointing, PlacementStrategy, PlacementTuner, StepProfiler, mlflow_logger
from perfkit.errors import PerfkitWarning
from tests.support.profiling import fit
from tests.support.tracking import ready_store


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize(("kind", "name"), [(StepProfiler, "summary"), (ActivationCheckpointing, "plan")])
def test_the_original_names_the_copy_that_ran_last(kind, name, clone):
    own = kind()
    with warnings.catch_warnings(action="error", category=PerfkitWarning):
        first, last, idle = clone(own), clone(clone(own)), clone(own)
        assert not getattr(own, name) and own.last_copy is None
        fit(first, max_steps=2)
        fit(last, max_steps=2)
        assert own.last_copy is last and getattr(last, name) and idle.last_copy is None
        assert clone(own).last_copy is None
    with pytest.warns(PerfkitWarning, match=rf"a copy of this {kind.__name__}.*\.last_copy\.{name}"):
        getattr(own, name)


def test_the_report_says_so_until_the_original_has_results_of_its_own():
    own = StepProfiler()
    fit(copy.deepcopy(own), max_steps=2)
    assert own.report().endswith(".last_copy.report()") and "Training" in own.last_copy.report()
    fit(own, max_steps=3)
    fit(copy.deepcopy(own), max_steps=2)
    with warnings.catch_warnings(action="error", category=PerfkitWarning):
        assert own.summary["summary/batches"] == 3 and "Training" in own.report()


@pytest.mark.filterwarnings("ignore:PlacementTuner has nothing to tune")
def test_the_tuner_names_its_copy():
    own = PlacementTuner()
    fit(ran := copy.deepcopy(own), strategy=PlacementStrategy({"": "cpu"}), max_steps=1)
    with pytest.warns(PerfkitWarning, match="a copy of this PlacementTuner"):
        assert own.plan is None and own.last_copy is ran


def test_a_strategy_names_its_copy():
    own = PlacementStrategy({"": "cpu"})
    fit(strategy=copy.deepcopy(own), max_steps=1)
    with pytest.warns(PerfkitWarning, match="a copy of this PlacementStrategy"):
        assert own.plan is None and own.last_copy.plan.placement


@pytest.mark.slow
def test_a_logger_names_its_copy_unless_they_share_the_run():
    ready_store()
    own = mlflow_logger("copies")
    fit(logger=copy.deepcopy(own), max_steps=1)
    with pytest.warns(PerfkitWarning, match=r"last_copy\.run_id"):
        assert own.run_id != own.last_copy.run_id
    fit(logger=copy.deepcopy(own), max_steps=1)  # Its run has begun by now.
    with warnings.catch_warnings(action="error", category=PerfkitWarning):
        assert own.run_id == own.last_copy.run_id
