"""Against Exprimo's own files and recorded results."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

from perfkit.placement.commands.sources import load_source
from perfkit.placement.planning.optimizers import make_optimizer
from perfkit.placement.planning.search import Search

FOLDER = Path(__file__).parents[3] / "shared" / "exprimo"
SCENARIOS = [
    f"{net}-{kind}"
    for net in ("alexnet", "resnet50", "inception")
    for kind in ("normal", "limited", "pipelined")
]
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/exprimo is absent")


@functools.cache
def source(name):
    return load_source(str(FOLDER / f"{name}.json"), None, None, None)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_costs_makespans_and_peaks(scenario):
    problem, recorded = (
        source(scenario).problem,
        json.loads((FOLDER / f"scenarios/{scenario}.json").read_text()),
    )
    for at, (layer, row) in enumerate(zip(problem.graph.layers, recorded["layers"], strict=True)):
        ours = layer.name, list(layer.parents), problem.graph.children[at], layer.output, layer.resident
        assert ours == tuple(
            row[key] for key in ("name", "parents", "children", "output_bytes", "weight_bytes")
        )
        times = [[row[way][kind] for kind in ("cpu", "gpu")] for way in ("forward_ms", "backward_ms")]
        np.testing.assert_allclose(problem.graph.times_ms[:, at, :2], times, rtol=1e-12)
    tolerance = 0.02 if "pipelined" in scenario else 1e-9
    for reference in recorded["references"]:
        outcome = problem.simulator.trace(reference["placement"])
        assert outcome.makespan_ms == pytest.approx(reference["makespan_ms"], rel=tolerance)
        assert outcome.peak_bytes == pytest.approx(reference["peak_memory_bytes"], rel=tolerance)
        assert outcome.overflow_bytes == pytest.approx(reference["overflow_bytes"], rel=tolerance)


@pytest.mark.parametrize(
    "name", ["e3_sa-alexnet", "e3_hc-alexnet-limited", "e3_ga-resnet50-limited", "e3_me-inception-pipeline"]
)
def test_its_configs_are_read_as_they_are(name):
    loaded = source(f"configs/{name}")
    optimizer = make_optimizer(loaded.config.optimizer, loaded.config.search_options, name)
    assert optimizer.planned_steps(loaded.problem.space) in (400, 20_000)
    assert loaded.config.simulator.simulator_comm_penalty == 0.25


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "target"), [("alexnet-pipelined", 199.08), ("resnet50-limited", 739)])
def test_auto_reaches_its_target(scenario, target):
    problem = source(scenario).problem
    search = Search(problem.space, problem.evaluate)
    make_optimizer("auto", {}, "test").run(search)
    assert search.best.score <= target
