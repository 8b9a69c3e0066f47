"""The simulator's rules, on graphs small enough to work out by hand."""

from itertools import pairwise

import numpy as np
import pytest

from perfkit import PerfkitError
from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.run_config import SimulatorOptions
from perfkit.simulator.layer_graph import BACKWARD, FORWARD, Layer, LayerGraph
from perfkit.simulator.schedule import Job, Schedule, one_job_at_a_time
from perfkit.simulator.simulator import MISSING_LINK_MS, Simulator
from tests.support import nets

GIB = 2**30


def simulator(parents, size=0, schedule=None, devices=None, layer=None, **options):
    """Each layer takes 1 ms forward and 2 ms backward. A link sends a GiB in 62.5 ms."""
    hardware = DeviceGraph.model_validate(devices or nets.device_graph(4, memory=100))
    layers = [Layer(str(at), str(at), own, size, size, **layer or {}) for at, own in enumerate(parents)]
    children = [[child for child, own in enumerate(parents) if at in own] for at in range(len(parents))]
    times = np.broadcast_to(np.array([1.0, 2.0])[:, None, None], (2, len(layers), len(hardware.devices)))
    graph = LayerGraph("test", layers, children, times)
    return Simulator(graph, hardware, SimulatorOptions(**options), schedule=schedule)


def chain(length):
    return [(), *((at,) for at in range(length - 1))]


DIAMOND = [(), (0,), (0,), (1, 2)]


def test_branches_overlap_unless_the_host_waits():
    assert simulator(DIAMOND).trace([1, 1, 1, 1]).makespan_ms == 12
    assert simulator(DIAMOND).trace([1, 1, 2, 1]).makespan_ms == 9
    assert simulator(DIAMOND, schedule=one_job_at_a_time(4)).trace([1, 1, 2, 1]).makespan_ms == 12


def test_a_transfer_costs_its_latency_and_its_size_over_the_efficiency():
    devices = nets.device_graph(latency_ms=5)
    outcome = simulator(chain(2), GIB, devices=devices, simulator_comm_penalty=0.5).trace([1, 2])
    assert outcome.makespan_ms == 6 + 2 * (5 + 125)
    transfers = [span for span in outcome.spans if span.channel is not None]
    assert transfers == [("0", FORWARD, 0, 1, 1, 131, 1, 2), ("1", BACKWARD, 0, 2, 134, 264, 2, 1)]


def test_an_output_goes_once_to_each_device_and_a_channel_carries_one_at_a_time():
    spans = simulator([(), (0,), (0,), (0,)], GIB).trace([1, 2, 2, 3]).spans
    sent = [
        (s.target, s.start_ms, s.end_ms) for s in spans if s.channel is not None and s.direction == FORWARD
    ]
    assert sent == [(2, 1, 63.5), (3, 63.5, 126)]


def test_peaks_and_overflow():
    devices = nets.device_graph(memory=100e-9)
    outcome = simulator(chain(4), 10, None, devices, {"resident": 20}, device_memory_utilization=0.5).trace(
        [1, 1, 1, 2]
    )
    assert outcome.peak_bytes == [0, 60 + 30, 20 + 10]
    assert (
        outcome.overflow_bytes == pytest.approx(40)
        and outcome.score == outcome.makespan_ms + outcome.overflow_bytes
    )


def test_a_real_layer_holds_what_it_saves_and_a_budget_cuts_that():
    layer = {"resident": 100, "saved": 50, "passing_parents": frozenset(range(4))}
    assert simulator(chain(4), 10, layer=layer).trace([0] * 4).peak_bytes[0] == 400 + 200
    assert simulator(chain(4), 0, layer=layer, checkpoint_budget=0.5).trace([0, 0, 0, 1]).peak_bytes[:2] == [
        375,
        150,
    ]
    assert simulator(chain(4), 10, layer={**layer, "update": 100}).trace([0] * 4).peak_bytes[0] == 800


@pytest.mark.parametrize(("in_flight", "makespan"), [(1, 24), (2, 15)])
def test_batches_in_flight_overlap(in_flight, makespan):
    assert simulator(chain(2), batches=4, pipeline_batches=in_flight).trace([1, 2]).makespan_ms == makespan


def test_pipeline_schedules_are_inputs():
    stages, batches = 4, 8

    def outcome(warm_up):
        waits = []
        for stage in range(stages):
            forwards, backwards = (
                [Job(at, way, stage) for at in range(batches)] for way in (FORWARD, BACKWARD)
            )
            ahead = warm_up(stage)
            steady = [job for pair in zip(backwards, forwards[ahead:], strict=False) for job in pair]
            waits += pairwise(forwards[:ahead] + steady + backwards[batches - ahead :])
        schedule = Schedule(batches, None, waits)
        return simulator(chain(stages), schedule=schedule, layer={"saved": 1}).trace(range(stages))

    gpipe, one_f_one_b = outcome(lambda stage: batches), outcome(lambda stage: stages - stage)
    assert gpipe.makespan_ms == one_f_one_b.makespan_ms == (batches + stages - 1) * 3
    assert (gpipe.peak_bytes, one_f_one_b.peak_bytes) == ([8, 8, 8, 8], [4, 3, 2, 1])
    stuck = Schedule(waits=[(Job(0, BACKWARD, 0), Job(0, FORWARD, 1))])
    assert simulator(chain(2), schedule=stuck).trace([0, 1]).makespan_ms == np.inf


def test_a_batch_of_placements_equals_one_at_a_time_on_any_number_of_threads():
    problem, alone = (nets.problem(shared={"n_threads": n}, batches=6, pipeline_batches=3) for n in (-1, 1))
    rows = problem.space.random(600, np.random.default_rng(0))
    exact = problem.evaluate(rows).ms
    assert exact.tolist() == alone.evaluate(rows).ms.tolist()
    assert exact[:20].tolist() == [problem.simulator.trace(row).makespan_ms for row in rows[:20]]

    cutoff = np.quantile(exact, 0.2)
    bounded = problem.evaluate(rows, np.full(len(rows), cutoff)).ms
    assert (bounded[exact <= cutoff] == exact[exact <= cutoff]).all()
    assert (bounded[exact > cutoff] > cutoff).all() and (bounded <= exact).all() and (bounded < exact).any()


def test_a_missing_link_is_named_and_ruled_out():
    devices = nets.device_graph()
    del devices["devices"][2]["neighbours"][1]
    one_way = simulator(chain(2), devices=devices)
    assert (one_way(np.array([[1, 2], [0, 2]])).ms >= MISSING_LINK_MS).tolist() == [True, False]
    with pytest.raises(
        PerfkitError, match="link from device 2 to device 1 is missing, and '1' and its parent '0'"
    ):
        one_way.trace([1, 2])
    for outside in ([0, 3], [-1, 0], [0]):
        with pytest.raises(ValueError, match="2 devices from 0 to 2"):
            one_way.trace(outside)


def test_shards_divide_the_work_and_the_weights():
    problem = nets.problem()
    whole = dict.fromkeys(problem.genes, 1)
    sharded = problem.simulate(whole | {"mix/left": [1, 2]})
    by_name = {
        span.layer: span for span in sharded.spans if span.direction == FORWARD and span.channel is None
    }
    left = next(span for span in problem.simulate(whole).spans if span.layer == "mix/left")
    shard = by_name["mix/left_shard1"]
    assert shard.device == 2 and by_name["mix/join_conc_mix/left"].device == 1
    assert shard.end_ms - shard.start_ms == pytest.approx((left.end_ms - left.start_ms) / 2, rel=0.05)
    with pytest.raises(PerfkitError, match="'pool' cannot be sharded"):
        problem.simulate(whole | {"pool": [1, 2]})


def test_colocated_layers_share_a_gene():
    genes = nets.problem(
        shared={"colocation_groups": [["data", "sum"]], "colocation_heuristic": {"delimiter": "/"}}
    ).genes
    assert (
        genes["data"] == genes["sum"]
        and genes["mix/left"] == genes["mix/join"]
        and len(set(genes.values())) == 6
    )
    with pytest.raises(PerfkitError, match=r"no layer 'stme'\. The nearest are 'stem'"):
        _ = nets.problem(shared={"colocation_groups": [["mix", "stme"]]}).genes
