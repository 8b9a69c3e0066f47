import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from perfkit.errors import PerfkitError
from perfkit.formats.graph import StepGraph
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.planning.problem import HostLink
from perfkit.recompute.planning.repeats import BlockSample
from perfkit.recompute.tracer import trace_step
from tests.support.budgets import rows, stack

pytestmark = pytest.mark.full_search


def with_replay_ms(graph, ms_of):
    timed = [
        value.model_copy(update={"replay": value.replay.model_copy(update={"ms": ms_of(value)})})
        if value.replay
        else value
        for value in graph.values
    ]
    return graph.model_copy(update={"values": timed})


def small_graph(seed):
    """A real trace of a random branching program, with seeded times in place of measured ones."""
    dice = random.Random(seed)
    weight = nn.Linear(1, 1)

    def step():
        live = [torch.ones(dice.randint(1, 4) * 256) * weight.weight[0]]
        for _ in range(8):
            a, b = live[-1], dice.choice(live)
            size = min(len(a), len(b))
            steps = (a.sin, a.tanh, lambda: torch.cat([a, b])[:2048], lambda: a[:size] * b[:size])  # noqa: B023
            live = [*live[-2:], dice.choice(steps)()]
        return live[-1].cumsum(0)[-1]

    return with_replay_ms(trace_step(weight, step, None), lambda value: dice.uniform(0.1, 5))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_small_graphs_are_within_two_percent_of_an_exhaustive_search(seed):
    planner = Planner(small_graph(seed))
    replayable = np.flatnonzero(planner.problem.replayable)
    every_plan = []
    for choice in itertools.product(range(3), repeat=len(replayable)):
        states = planner.problem.nothing_dropped()
        states[replayable] = choice
        every_plan.append(planner.solution(states))
    peaks = sorted(
        {
            plan.activation_bytes
            for plan in every_plan
            if plan.activation_bytes <= planner.plain.activation_bytes
        }
    )
    assert planner.least.activation_bytes == peaks[0]
    for limit in peaks:
        found = planner.solve(limit)
        assert found.activation_bytes <= limit
        assert found.ms <= 1.02 * min(plan.ms for plan in every_plan if plan.activation_bytes <= limit)


@pytest.fixture(scope="module")
def traced():
    model, (batch,) = stack(), rows(1)
    before = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    return (
        model,
        before,
        trace_step(model, lambda: model(batch).square().mean(), batch),
        torch.get_rng_state(),
    )


def test_tracing_names_ops_and_leaves_no_trace(traced):
    model, (state, random_state), graph, random_state_after = traced
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert torch.equal(random_state, random_state_after) and all(p.grad is None for p in model.parameters())
    first = graph.ops[0]
    assert (first.module, first.name, first.flops) == ("0.0", "addmm", 2 * 1024 * 32 * 32)
    assert first.forward_ms > 0 and first.backward_ms > 0
    assert sorted(graph.weights[index].names[0] for index in first.weights) == ["0.0.bias", "0.0.weight"]
    graph.save("graph.json")
    assert StepGraph.load("graph.json") == graph


def test_an_op_that_writes_two_views_of_a_tensor_does_not_keep_it_alive():
    model = nn.Linear(8, 1)

    def step():
        for _ in range(4):
            torch._foreach_add_(torch.zeros(2**18).chunk(2), 1.0)
        return model(torch.ones(8)).sum()

    assert Planner(trace_step(model, step, None)).plain.activation_bytes <= 2 * 2**20 + 4096


def test_a_seed_fixes_the_plan(traced):
    plans = [Planner(traced[2]).solve(2_000_000) for _ in range(2)]
    assert plans[0].states.any() and np.array_equal(plans[0].states, plans[1].states)


def test_effort_changes_only_how_fast_a_plan_is_and_its_variable_is_checked(traced, monkeypatch):
    brief, full = (Planner(traced[2], effort=effort) for effort in (0.001, 1))
    assert brief.least.activation_bytes == full.least.activation_bytes
    assert brief.solve(2_000_000).activation_bytes <= 2_000_000
    monkeypatch.setenv("PERFKIT_PLANNER_EFFORT", "none")
    with pytest.raises(PerfkitError, match="PERFKIT_PLANNER_EFFORT is 'none'"):
        Planner(traced[2])


def test_a_deep_model_gets_the_plan_of_a_few_of_its_blocks():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Tanh()) for _ in range(48)))
    batch = torch.randn(512, 32)
    graph = trace_step(model, lambda: model(batch).sum(), batch)
    planner = Planner(with_replay_ms(graph, lambda value: 10 if "addmm" in value.key else 1), effort=0.2)
    assert BlockSample.of(planner.problem) is not None
    limit = int(0.6 * planner.plain.activation_bytes)
    found = planner.solve(limit)
    assert found.activation_bytes <= limit
    # Each block saves two tensors, and can make one from the other with two cheap ops.
    assert found.ms < 48 * 2.2


def test_a_host_bound_plan_drops_in_few_modules():
    model = nn.Sequential(*(nn.Sequential(*(nn.Softplus() for _ in range(12))) for _ in range(4)))
    batch = torch.randn(4096, requires_grad=True)
    graph = with_replay_ms(trace_step(model, lambda: model(batch).sum(), batch), lambda value: 0.001)
    planner = Planner(graph, effort=0.3)
    found = planner.solve(planner.plain.activation_bytes - 5 * batch.nbytes)
    modules = [key.partition(".")[0] for key in planner.problem.drops_of(found.states)]
    assert len(modules) >= 5 and len(set(modules)) == 1


def test_the_links_speed_and_the_hosts_room_decide_what_is_offloaded(traced):
    graph = with_replay_ms(traced[2], lambda value: 1.0)

    def solved(bytes_per_ms, room_bytes):
        planner = Planner(graph, effort=0.1, link=HostLink(frozenset(["cpu"]), bytes_per_ms, room_bytes))
        found = planner.solve(limit := planner.plain.activation_bytes // 2)
        assert found.activation_bytes <= limit
        return set(planner.problem.drops_of(found.states).values()), planner.problem.offloaded_bytes(
            found.states
        )

    assert solved(1e8, 2**30)[0] == {"offloaded"}
    assert "offloaded" not in solved(1e3, 2**30)[0]
    ways, offloaded_bytes = solved(1e8, 500_000)
    assert ways > {"offloaded"} and 0 < offloaded_bytes <= 500_000
