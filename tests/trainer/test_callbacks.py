"""Each of Lightning's callbacks gives plain training's result on two ranks, or is refused by name."""

import pytest
from pytorch_lightning import callbacks as stock

from tests.pipeline.support import Launch, refusal
from tests.support.strategies import ON_RANKS, Net, assert_has, fit, trainer_for
from tests.trainer import callbacks

pytestmark = pytest.mark.slow
launch = Launch(2)
CASES = [
    (strategy, name)
    for strategy in ON_RANKS
    for name in callbacks.CALLBACKS
    if not (strategy == "pipeline" and "Pruning" in name)
]
for strategy, name in CASES:
    launch.add((strategy, name), callbacks.outcome, name, strategy)


@pytest.mark.parametrize(("strategy", "name"), CASES)
def test_weights_metrics_and_checkpoints_are_plain(strategy, name):
    callbacks.assert_plain(name, *launch[strategy, name])


@launch.case
def pruned_pipeline():
    model = Net()
    return refusal(fit, trainer_for("pipeline", callbacks=[callbacks.pruning()]), model), model.state_dict()


def test_a_pipeline_refuses_pruning_before_it_trains():
    for message, weights in launch[pruned_pipeline]:
        assert "ModelPruning replaces parameters" in message
        assert_has(weights, Net().state_dict())


def test_no_callback_of_this_lightning_is_forgotten():
    assert set(stock.__all__) - callbacks.LEFT_OUT <= callbacks.CALLBACKS.keys()
