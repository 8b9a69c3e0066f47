"""Each `torch.func` transform gives plain training's weights on two ranks, or is refused by name."""

import pytest
import torch
from torch import nn

from tests.pipeline.support import Launch, refusal
from tests.support.strategies import ON_RANKS, Net, assert_has, fit, trainer_for
from tests.trainer import transforms
from tests.trainer.transforms import PLACES, TRANSFORMS

pytestmark = pytest.mark.slow
launch = Launch(2)
# Transforms that are built on others are tried at fewer places.
CASES = [
    (strategy, name, place)
    for strategy in ON_RANKS
    for name in TRANSFORMS
    for place in (PLACES if name in ("vmap", "grad", "jvp") else PLACES[:2])
]
for strategy, name, place in CASES:
    launch.add((strategy, name, place), transforms.outcome, name, place, strategy)


def is_refused(strategy, name, place):
    if strategy == "layer_parallel":
        return name == "linearize" and place in ("in a block", "over a layer")
    if place == "in a block" or name in ("functional_call", "stack_module_state"):
        return False
    return name != "vmap" or place == "over a layer"


@pytest.mark.parametrize(("strategy", "name", "place"), CASES)
def test_it_works_or_is_refused_by_name(strategy, name, place):
    outcomes = launch[strategy, name, place]
    if is_refused(strategy, name, place):
        assert all(f"torch.func.{name}" in message for message, _ in outcomes), outcomes[0][0]
    else:
        transforms.assert_plain(name, place, *outcomes)


class MapsItsHead(Net):
    def forward(self, x):
        return torch.vmap(self.head)(self.backbone(x))


@launch.case
def mapped_head():
    return fit(trainer_for("pipeline", max_steps=3, limit_val_batches=0), MapsItsHead()).state_dict()


def test_the_last_stage_may_map_a_layer():
    expected = fit(trainer_for(max_steps=3, limit_val_batches=0), MapsItsHead()).state_dict()
    for found in launch[mapped_head]:
        assert_has(found, expected)


class Normalises(Net):
    def loss(self, x, y):
        norm = nn.BatchNorm1d(6, track_running_stats=False, dtype=x.dtype)
        return super().loss(torch.func.grad(lambda rows: norm(rows).sin().sum())(x), y)


@launch.case
def normalised():
    return refusal(fit, trainer_for("layer_parallel"), Normalises())


def test_batch_statistics_under_a_transform_are_refused():
    assert all("torch.func.grad runs a BatchNorm" in message for message in launch[normalised])
