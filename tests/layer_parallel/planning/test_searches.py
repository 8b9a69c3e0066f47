"""The searches against brute force, and what every plan must satisfy."""

import functools
import itertools
import random

import numpy as np
import pytest

from perfkit import PerfkitError
from perfkit.layer_parallel.planning.configurations import SINGLE, configurations_of, data_parallel
from perfkit.layer_parallel.planning.costs import Costs, DeviceBlock
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.planning.planner import plan_parallel
from tests.layer_parallel.planning.support import Builder, WorkTimer


def random_chain(rng, builder, source, budget):
    """Its last layer, and its steps: a layer, or (branches, join). An empty branch is a shortcut."""
    steps = []
    while budget:
        if budget >= 2 and rng.random() < 0.7:
            inside = rng.randint(max(1, budget - 3), budget - 1)
            cuts = sorted(rng.sample(range(1, inside), min(inside - 1, rng.randint(1, 3))))
            sizes = [b - a for a, b in itertools.pairwise([0, *cuts, inside])]
            sizes += [0] * (len(sizes) == 1 or rng.random() < 0.2)
            ends, branches = zip(*(random_chain(rng, builder, source, size) for size in sizes), strict=True)
            source, budget = builder.join(*ends), budget - inside - 1
            steps.append((branches, source))
        else:
            source, budget = builder.conv(source, rng.choice([1, 3, 5])), budget - 1
            steps.append(source)
    return source, steps


def layers_in(steps):
    for step in steps:
        yield from [step] if isinstance(step, int) else [*layers_in(itertools.chain(*step[0])), step[1]]


class BruteForce:
    """Lists every schedule's time, on a grid with an axis for each layer's choices. It takes no minimum."""

    def __init__(self, network, machine, timer, candidates, limit):
        self.layers, self.limit = network.layers, limit
        self.costs, self.whole = Costs(network, machine, timer, candidates), DeviceBlock(0, machine.devices)
        self.grid = np.ix_(*([self.costs.configurations.index(each) for each in own] for own in candidates))

    def totals(self, steps, side_by_side):
        self.side_by_side = side_by_side
        start, end = (0, self.whole), (len(self.layers) - 1, self.whole)
        return [
            self.layer(*start) + ms + self.layer(*end) for ms in self.chain(steps, self.whole, start, end)
        ]

    def chain(self, steps, block, before, after):
        ways = []
        for step in steps:
            here = (step if isinstance(step, int) else step[1]), block
            if isinstance(step, int):
                ways.append([self.move(before, here)])
            else:
                ways.append(self.fork([branch for branch in step[0] if branch], block, before, here))
                ways += [[self.move(before, here)] for branch in step[0] if not branch]
            ways.append([self.layer(*here)])
            before = here
        return [sum(parts) + self.move(before, after) for parts in itertools.product(*ways)]

    def fork(self, branches, block, *ends):
        if len(branches) == 1:
            return self.chain(branches[0], block, *ends)
        divisions = [(np.add, branches[:at], block, branches[at:], block) for at in range(1, len(branches))]
        for sides in itertools.product((0, 1), repeat=len(branches)):
            if self.side_by_side and block.size > 1 and 0 < sum(sides) < len(sides):
                one, other = (
                    [b for b, own in zip(branches, sides, strict=True) if own == side] for side in (0, 1)
                )
                divisions.append((np.maximum, one, block.halves()[0], other, block.halves()[1]))
        return [
            join(first, second)
            for join, one, here, other, there in divisions
            for first, second in itertools.product(
                self.fork(one, here, *ends), self.fork(other, there, *ends)
            )
        ]

    def layer(self, index, block):
        ms = self.costs.layer_ms[index, self.grid[index]]
        return np.where(
            (self.costs.counts[self.grid[index]] <= block.size) & self.within(index, 0), ms, np.inf
        )

    def move(self, before, after):
        (source, sender), (target, receiver) = before, after
        inputs = self.layers[target].inputs
        table = self.costs.move_ms(
            target, next(each for each in inputs if each.source == source), sender, receiver
        )
        ms = np.pad(table, (0, len(self.costs.counts)), constant_values=np.inf)[
            self.grid[source], self.grid[target]
        ]
        return np.where(source == 0 or self.within(target, ms * len(inputs)), ms, np.inf)

    def within(self, index, moves_ms):
        if self.limit is None or self.layers[index].is_fixed:
            return True
        own = self.grid[index]
        spent = (self.costs.layer_ms[index, own] + moves_ms) * self.costs.counts[own]
        return spent <= self.limit * self.costs.layer_ms[index, 0] + 1e-12


def random_machine(rng):
    return Machine(rng.choice([2, 3, 4, 4, 6, 8]), 10 ** rng.uniform(5, 7), 10 ** rng.uniform(-3, -1.5))


def assert_can_run(plan):
    """On the devices given, none doing two things at once, and each layer after its inputs."""
    ends = [layer.start_ms + layer.compute_ms + layer.sync_ms for layer in plan.layers]
    assert max(ends) == pytest.approx(plan.predicted_ms)
    assert plan.devices_used <= plan.devices
    for index, layer in enumerate(plan.layers):
        assert layer.split.ranks.stop <= plan.devices
        assert all(ends[source] <= layer.start_ms + 1e-9 for source in layer.inputs)
        for other, end in zip(plan.layers[:index], ends, strict=False):
            if set(other.split.ranks) & set(layer.split.ranks):
                assert min(end, ends[index]) <= max(other.start_ms, layer.start_ms) + 1e-9


@functools.cache
def solved(seed):
    rng, builder = random.Random(seed), Builder()
    _, steps = random_chain(rng, builder, 0, rng.randint(3, 6))
    network, machine, timer = builder.network(), random_machine(rng), WorkTimer(seed=seed)
    candidates = []
    for layer in network.layers:  # A few of its configurations, so that the grid stays small.
        own = configurations_of(layer, machine.devices)
        kept = {SINGLE, data_parallel(machine.devices), *rng.sample(own, min(2, len(own)))}
        candidates.append([each for each in own if each in kept])
    by_key = {layer.key: own for layer, own in zip(network.layers, candidates, strict=True)}
    limit = rng.choice([None, None, 1.5, 3.0])
    plan = plan_parallel(
        network,
        machine,
        timer,
        amplification_limit=limit,
        allows=lambda key, split: (split.by, split.devices) in by_key[key],
    )
    return plan, steps, BruteForce(network, machine, timer, candidates, limit)


SEEDS = range(140)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_search_equals_brute_force(seed):
    plan, steps, brute = solved(seed)
    (in_turn, *_) = brute.totals(steps, side_by_side=False)
    shared = np.ones(in_turn.shape, bool)
    for branches, _ in (step for step in steps if not isinstance(step, int)):
        for one, other in itertools.pairwise(layers_in(itertools.chain(*branches))):
            shared &= brute.grid[one] == brute.grid[other]
    expected = {
        "data_parallel": brute.costs.layer_ms[:, brute.costs.data_parallel].sum(),
        "chain": in_turn[shared].min(),
        "jia": in_turn.min(),
        "multi_chain": min(total.min() for total in brute.totals(steps, side_by_side=True)),
    }
    assert plan.searches_ms == pytest.approx(expected, rel=1e-9)
    assert plan.predicted_ms == plan.searches_ms["multi_chain"]
    assert_can_run(plan)


def test_those_graphs_tell_the_searches_apart():
    totals = [list(solved(seed)[0].searches_ms.values()) for seed in SEEDS]
    for worse in range(3):
        assert sum(own[worse + 1] < 0.99 * own[worse] for own in totals) >= 10


def tangled_network(rng):
    """Joins of any earlier layers, so that forks overlap as in a DenseNet."""
    builder, unread = Builder(), {0}
    for last in range(rng.randint(4, 14)):
        sources = rng.sample(range(last + 1), min(last + 1, rng.choice([1, 1, 2, 3])))
        made = builder.join(*sources) if len(sources) > 1 else builder.conv(sources[0], rng.choice([1, 3]))
        unread = unread - {*sources} | {made}
    builder.join(*sorted(unread))
    return builder.network()


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_gets_a_plan_that_is_never_slower_than_a_simpler_searchs(seed):
    rng = random.Random(seed)
    network, machine, timer = tangled_network(rng), random_machine(rng), WorkTimer(seed=seed)
    plan = plan_parallel(network, machine, timer)
    totals = list(plan.searches_ms.values())
    assert len(totals) == 4 and totals == sorted(totals, reverse=True)
    assert_can_run(plan)
    last = plan.layers[-1]
    assert last.start_ms + last.compute_ms + last.sync_ms == pytest.approx(plan.predicted_ms)
    only_home = plan_parallel(network, machine, timer, allows=lambda key, split: False)
    assert only_home.predicted_ms == pytest.approx(totals[0])
    assert_can_run(plan_parallel(network, machine, timer, amplification_limit=1.2))


def fork_of(branches, length=2):
    builder = Builder()
    stem = builder.conv(0)
    ends = [functools.reduce(lambda at, _: builder.conv(at), range(length), stem) for _ in range(branches)]
    builder.join(*ends)
    return builder.network()


FAST_LINKS = Machine(4, 1e8, 0.001)


def test_small_branches_run_side_by_side_and_nested_ones_too():
    builder = Builder()
    inner = [builder.conv(0) for _ in range(2)]
    halves = [builder.join(builder.conv(fork), builder.conv(fork)) for fork in inner[:1]]
    halves.append(builder.join(builder.conv(inner[1]), builder.conv(inner[1])))
    builder.join(*halves)
    plan = plan_parallel(builder.network(), FAST_LINKS, WorkTimer(launch_ms=1))
    leaves = [plan.layers[at] for at in (3, 4, 6, 7)]
    assert sorted(layer.split.first for layer in leaves) == [0, 1, 2, 3]
    assert plan.predicted_ms < 0.6 * plan.searches_ms["jia"]
    in_turn = plan_parallel(builder.network(), FAST_LINKS, WorkTimer(launch_ms=1), side_by_side=False)
    assert in_turn.predicted_ms == plan.searches_ms["jia"]
    assert {layer.split.first for layer in in_turn.layers} == {0}


@pytest.mark.parametrize("branches", [12, 40])
def test_a_very_wide_fork_still_fills_the_devices(branches):
    plan = plan_parallel(fork_of(branches), FAST_LINKS, WorkTimer(launch_ms=1))
    assert plan.predicted_ms < 0.4 * plan.searches_ms["jia"]
    assert_can_run(plan)


def test_the_amplification_limit_trades_time_for_device_time():
    network, machine, timer = fork_of(1, length=6), Machine(8, 1e8, 0.001), WorkTimer()
    alone = plan_parallel(network, Machine(1, 1e8, 0.001), timer).predicted_ms
    plans = [plan_parallel(network, machine, timer, amplification_limit=limit) for limit in (1, 2, 4, None)]
    for limit, plan in zip((1, 2, 4), plans, strict=False):
        handing_out = plan.layers[1].transfer_ms * 8 + plan.layers[-1].total_ms * 8
        assert plan.device_ms - handing_out <= limit * alone * (1 + 1e-9)
    assert plans[0].devices_used == 1
    assert plans[0].predicted_ms > plans[1].predicted_ms > plans[3].predicted_ms
    assert plans[0].device_ms < plans[1].device_ms < plans[3].device_ms
    with pytest.raises(PerfkitError, match="Give 1 or more"):
        plan_parallel(network, machine, timer, amplification_limit=0.5)
