"""Gradients, weights and running statistics equal one process's, under every kind of plan."""

import pytest

from perfkit.formats.parallel_plan import SPLITS
from tests.layer_parallel.models import NETS
from tests.layer_parallel.support import compare, random_plan, run_cases

pytestmark = pytest.mark.slow
SEEDS = range(2)
_keys = {}


def one_split(net, by):
    outcome = compare(NETS[net], {"net": by}, steps=2)
    _keys[net] = [layer.key for layer in outcome.plan.layers]
    return outcome


def mixed(net, seed):
    return compare(NETS[net], random_plan(_keys[net], f"{net} {seed}"), steps=2 + seed)


@pytest.fixture(scope="module", params=[2, 4])
def outcomes(request, tmp_path_factory):
    cases = {(net, by): (one_split, net, by) for net in NETS for by in SPLITS}
    cases |= {(net, seed): (mixed, net, seed) for net in NETS for seed in SEEDS}
    return run_cases(request.param, cases, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("by", SPLITS)
@pytest.mark.parametrize("net", NETS)
def test_each_kind_of_split(outcomes, net, by):
    ranks = outcomes[net, by]
    assert all(rank.difference < 1e-9 and not rank.warnings for rank in ranks), ranks
    convolutions = [layer for layer in ranks[0].plan.layers if layer.op == "conv"]
    assert convolutions and {layer.split.by for layer in convolutions} == {by}
    for layer in convolutions:
        copies = sum(rank.held[f"{layer.module}.weight"] for rank in ranks)
        assert copies == pytest.approx(1 if by in ("filter", "channel", "single") else len(ranks))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("net", NETS)
def test_mixed_plans_on_subsets_of_ranks(outcomes, net, seed):
    ranks = outcomes[net, seed]
    assert all(rank.difference < 1e-9 and not rank.warnings for rank in ranks), ranks
    for layer in ranks[0].plan.layers:
        if layer.op in ("conv", "linear"):
            holders = {at for at, rank in enumerate(ranks) if rank.held[f"{layer.module}.weight"]}
            assert layer.split.first in holders and holders <= set(layer.split.ranks)
