import numpy as np
import pytest
from scipy.special import expit

from perfkit import PerfkitError
from perfkit.placement.exprimo.annealing import chance
from perfkit.placement.planning import variation
from perfkit.placement.planning.map_elites import niches_of
from perfkit.placement.planning.optimizers import make_optimizer
from perfkit.placement.planning.search import Search
from perfkit.simulator.simulator import Scores
from tests.support import nets

# No GPU holds the whole net.
TIGHT = nets.problem(devices=nets.device_graph(memory=0.0012))
SHORT = {
    "auto": {"steps": 1500},
    "linear_search": {},
    "hill_climber": {},
    "random_hill_climber": {"steps": 200},
    "sa": {"steps": 200, "temp_schedule": 0.01},
    "scipy_sa": {"steps": 200},
    "pso": {"steps": 10, "swarm_size": 20, "w": 0.7, "l1": 1.5, "l2": 1.5},
    "ga": {"generations": 15, "population_size": 21},
    "map-elites": {"steps": 300},
}


def search(name, options=None, problem=TIGHT, seed=0, real=None):
    """The finished search, with every placement that it scored as `rows`."""
    rows = []

    def evaluate(placements, cutoffs):
        rows.extend(placements.tolist())
        return problem.evaluate(placements, cutoffs)

    found = Search(problem.space, evaluate, seed=seed, real_evaluator=real)
    optimizer = make_optimizer(name, SHORT[name] | (options or {}), "config.json")
    optimizer.run(found)
    assert optimizer.planned_steps(problem.space) in (None, found.step)
    found.rows = rows
    return found


@pytest.mark.parametrize("name", SHORT)
def test_each_is_seeded_improves_and_returns_the_best_that_it_scored(name):
    found = search(name)
    assert found.rows == search(name).rows
    assert (found.rows == search(name, seed=1).rows) == (name in ("linear_search", "hill_climber"))
    scores = TIGHT.evaluate(np.array(found.rows)).total
    assert found.best.score == scores.min() == TIGHT.evaluate(found.best.genes[None]).total[0] < scores[0]
    assert [point.score for point in found.history] == sorted(
        set(np.minimum.accumulate(scores)), reverse=True
    )
    assert min(map(min, search(name, problem=nets.problem(shared={"allow_cpu": False})).rows)) == 1


@pytest.mark.parametrize("name", SHORT)
def test_each_copes_with_one_device_and_with_one_gene(name):
    everything = {"colocation_groups": [list(TIGHT.genes)]}
    assert search(name, problem=nets.problem(devices=nets.device_graph(1))).best.genes.tolist() == [0] * 9
    assert search(name, problem=nets.problem(shared=everything)).best.genes.tolist() in ([1], [2])


@pytest.mark.parametrize(
    "problem", [TIGHT, nets.problem(batches=6, pipeline_batches=3)], ids=["tight", "pipelined"]
)
def test_auto_finds_what_trying_everything_finds(problem):
    best = search("linear_search", problem=problem)
    assert len(set(map(tuple, best.rows))) == 3**9 and len(set(best.best.genes)) > 1
    assert search("auto", {"steps": None}, problem).best.score == pytest.approx(best.best.score, rel=1e-9)


def test_auto_finds_its_way_around_missing_links():
    devices = nets.device_graph(memory=0.0012)
    for device in devices["devices"][1:]:
        del device["neighbours"][1]
    star = nets.problem(devices=devices)
    assert search("auto", {"steps": None}, star).best.score == pytest.approx(
        search("linear_search", problem=star).best.score
    )


GA_OPTIONS = [
    *({"parent_selection_mechanism": "tournament"}, {"parent_selection_function": "exponential"}),
    *({"parent_selection_function_s": 1.2}, {"crossover_type": "uniform"}, {"crossover_type": "3-point"}),
    *(
        {"crossover_rate": 0.1},
        {"mutation_rate": 0.5},
        {"zone_mutation_rate": 0.5},
        {"copy_mutation_rate": 0.5},
    ),
    *(
        {"evolve_mutation_rate": True},
        {"elite_size": 5},
        {"include_trivial_solutions_in_initialization": False},
    ),
]
ELITE_OPTIONS = [
    *(
        {"selection": "tournament"},
        {"crossover_rate": 1},
        {"mutation_rate": 0.5},
        {"copy_mutation_rate": 0.5},
    ),
    *({"zone_mutation_rate": 0.5}, {"replace_mutation_rate": 0.5}, {"initial_size": 5}),
    *({"dimension_sizes": [1, 2, -1]}, {"include_trivial_solutions": False}),
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("ga", options) for options in GA_OPTIONS),
        *(("map-elites", options) for options in ELITE_OPTIONS),
        *(("pso", {option: 0.1}) for option in ("w", "l1", "l2")),
        ("sa", {"temp_schedule": ["exponential_multiplicative_decay", 1e6, 0.99]}),
    ],
    ids=str,
)
def test_an_option_takes_effect(name, options):
    assert search(name, options).rows != search(name).rows


def test_the_variations():
    rng, space = np.random.default_rng(0), TIGHT.space
    assert (np.diff(variation.crossover_masks(50, 9, 3, rng)).sum(axis=1) == 3).all()
    zones = variation.with_zones(np.full((2000, 9), -1), 0.5, space, rng) >= 0
    assert (np.diff(zones, prepend=False, append=False).sum(axis=1) == 2).all() and 1.6 < zones.sum(
        1
    ).mean() < 2
    assert variation.tournament(np.array([3.0, 1.0, 2.0]), 20, 50, rng).tolist() == [1] * 20
    assert chance(3, 2) == pytest.approx(expit(-1.5)) and chance(1e30, 1e-300) == chance(1, 0) == 0


def test_the_archive_holds_the_best_of_each_niche():
    found = search("map-elites", {"dimension_sizes": [-1, -1, -1], "archive_log_period": 70})
    assert niches_of(np.array([[2] * 8 + [0]]), found.archive.shape, TIGHT.space).tolist() == [[2, 1, 1]]
    rows, best = np.array(found.rows), {}
    for niche, score in zip(
        niches_of(rows, found.archive.shape, TIGHT.space).tolist(), TIGHT.evaluate(rows).total, strict=True
    ):
        best[tuple(niche)] = min(score, best.get(tuple(niche), np.inf))
    assert {niche: elite.score for niche, elite in found.archive.elites.items()} == best
    assert list(found.archive_logs) == [
        *(f"step_{step:06}" for step in (70, 140, 210, 280)),
        "1_simulation_finished",
    ]


def test_the_genetic_algorithm_can_shard():
    heavy = {"data": {"type": "Input", "tensor": [1, 8, 8, 64]}, "wide": nets.convolution(["data"], 64, 7)}
    problem = nets.problem({"layers": heavy})
    found = search("ga", {"mutation_rate": 0.5, "mutation_sharding_rate": 0.5}, problem)
    placement = problem.placement_of(found.best.genes)
    assert placement["wide"] == [1, 2] and problem.simulate(placement).score == found.best.score


@pytest.mark.parametrize(
    ("name", "options", "rescored"),
    [
        ("ga", {"benchmarking_generations": 20, "benchmarking_population_size": 6, "mutation_rate": 0.2}, 6),
        ("map-elites", {"benchmarking_steps": 100, "benchmarking_n_keep": 4}, 4),
        ("map-elites", {"benchmark_before_selection": True, "benchmarking_time_threshold": 1e3}, None),
    ],
)
def test_a_real_evaluator_takes_over(name, options, rescored):
    calls = []

    def real(rows, cutoffs):
        """Slower than any simulated time, and best with everything on the CPU."""
        calls.append(rows)
        return Scores(1e4 + (rows > 0).sum(axis=1), np.zeros(len(rows)))

    simulated, found = (
        search(name, {"mutation_rate": options.get("mutation_rate", 0.05)}),
        search(name, options, real=real),
    )
    first = TIGHT.evaluate(calls[0]).total
    assert first[0] == simulated.best.score
    assert len(first) == (rescored or sum(elite.score <= 1e3 for elite in simulated.archive.elites.values()))
    assert found.best.score == min(real(rows, None).ms.min() for rows in calls.copy())
    assert not rescored or found.best.score < real(calls[0], None).ms.min()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ga", {"mutation_rat": 1}, "unknown option 'mutation_rat'. The nearest are 'mutation_rate'"),
        ("ga", {"population_size": -5}, r"population_size: .* \(found -5\)"),
        ("ga", {"crossover_type": "two-point"}, "crossover_type"),
        ("ga", {"elite_size": 21}, "elite_size"),
        ("sa", {"temp_schedule": ["linear", 1]}, "a schedule is a constant temperature, or"),
        ("map-elites", {"dimension_sizes": [0, 1, 1]}, "dimension_sizes.0"),
        (
            "map-elites",
            {"benchmarking_steps": 1, "benchmarking_time_threshold": 1e-9},
            "best simulated score is",
        ),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(PerfkitError, match=message):
        search(name, options)


def test_too_large_a_space_is_not_tried_in_full():
    with pytest.raises(PerfkitError, match=r"would try 7\^9 placements"):
        search("linear_search", problem=nets.problem(devices=nets.device_graph(7)))
