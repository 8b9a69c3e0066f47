"""A plan in a checkpoint that cannot be read gives a warning, under every feature."""

from types import SimpleNamespace

import pytest

from perfkit import ActivationCheckpointing, PlacementTuner
from perfkit.errors import PerfkitWarning
from perfkit.pipeline.checkpoints import split_in
from perfkit.placement.saved_placement import plan_in

STATE = {"version": 1, "budget": {"budget": 0.5}}
READERS = {
    "ActivationCheckpointing": lambda bad: ActivationCheckpointing(0.5).load_state_dict(
        STATE | {"plan": bad}
    ),
    "PlacementTuner": lambda bad: PlacementTuner().load_state_dict({"tuning": bad}),
    "PlacementStrategy": lambda bad: plan_in({"perfkit_placement": {"plan": bad}}, SimpleNamespace(), []),
    "PipelineStrategy": lambda bad: split_in({"perfkit_pipeline": {"version": 1, "split": bad}}),
}


@pytest.mark.parametrize("bad", [None, "{", "{}", 3, [1]])
@pytest.mark.parametrize("feature", READERS)
def test_the_feature_warns_and_plans_again(feature, bad):
    with pytest.warns(PerfkitWarning, match=f"{feature} plans again. The checkpoint's plan"):
        assert READERS[feature](bad) is None
