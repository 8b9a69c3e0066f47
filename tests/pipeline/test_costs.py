"""The simulator's view of a pipeline, on steps whose best split is known."""

from itertools import combinations

import numpy as np
import pytest

from perfkit.formats.device_graph import Channel
from perfkit.pipeline.planning.call_sequence import CallSequence, ModuleCall, WeightInfo
from perfkit.pipeline.planning.costs import PipelineCosts, RankResources
from perfkit.pipeline.planning.schedules import BACKWARD, FORWARD, Action

pytestmark = pytest.mark.slow  # The simulator is compiled.
MICROBATCHES, SAVED = 8, 1000


def costs_of(block_ms, capacities=(10**9, 10**9), share=None, replay_ms=0.0):
    """Under GPipe, with backward twice as long as forward, and links that take no time."""
    names, ranks = [f"b{at}" for at in range(len(block_ms))], len(capacities)
    drops = [(SAVED // 2, replay_ms)]
    positions = [ModuleCall((name, 0), {name}, saved_bytes=SAVED, drops=drops) for name in names]
    outline = CallSequence("M", positions, dict.fromkeys(names, WeightInfo((0,), 0, True, False)), {})
    times = np.array([[block_ms] * ranks, [np.multiply(block_ms, 2)] * ranks], dtype=float)
    orders = [
        [Action(rank, kind, index) for kind in (FORWARD, BACKWARD) for index in range(MICROBATCHES)]
        for rank in range(ranks)
    ]
    machine = RankResources(list(capacities), [0.0] * ranks, Channel(bandwidth=1e9, latency_ms=0), 0.0, False)
    return PipelineCosts(outline, times, orders, machine, share)


def test_even_stages_take_their_work_and_one_bubble():
    prediction = costs_of([1] * 8).predict(["b4"])
    assert prediction.ms == pytest.approx((MICROBATCHES + 1) * 4 * 3)
    assert prediction.peak_bytes == [MICROBATCHES * 4 * SAVED] * 2


def test_it_balances_time_and_not_the_number_of_blocks():
    assert costs_of([1] * 7 + [5]).best_splits(1) == [("b6",)]


def test_it_stays_within_each_ranks_memory():
    assert costs_of([1] * 8, (MICROBATCHES * 2 * SAVED, 10**9)).best_splits(1) == [("b2",)]
    assert costs_of([1] * 8, (SAVED, SAVED)).best_splits(1) == []


@pytest.mark.parametrize(("replay_ms", "cut"), [(0.01, "b4"), (2.0, "b3"), (20.0, "b2")])
def test_it_weighs_recompute_against_an_uneven_split(replay_ms, cut):
    costs = costs_of([1] * 8, (MICROBATCHES * 2 * SAVED, 10**9), share=1.0, replay_ms=replay_ms)
    assert costs.best_splits(1) == [(cut,)]


def test_the_local_search_comes_close_to_trying_every_split():
    costs = costs_of(np.random.default_rng(0).uniform(1, 5, 15), (10**9,) * 4)
    everything = [costs.predict(split).ms for split in combinations(costs.cuts, 3)]
    ranked = costs.ranked()
    assert len(ranked) < len(everything) / 2 and ranked[0][1] <= 1.02 * min(everything)
