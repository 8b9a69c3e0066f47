"""Real steps of a net, as a search's evaluator."""

import pytest

from perfkit.formats.run_config import BenchmarkOptions
from perfkit.placement.exprimo.net_benchmark import OUT_OF_MEMORY_BYTES, NetBenchmark
from perfkit.placement.exprimo.net_model import NetModel
from tests.core.test_oom import OTHER_ERRORS, OUT_OF_MEMORY
from tests.support import nets


def measure_failing_with(error, monkeypatch):
    def forward(self, batch):
        raise error

    monkeypatch.setattr(NetModel, "forward", forward)
    problem = nets.problem(batch_size=2)
    options = BenchmarkOptions(device_map=["cpu"] * problem.space.device_count)
    return NetBenchmark(problem, problem.net, options, "c.json").measure(dict.fromkeys(problem.genes, 0))


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=repr)
def test_running_out_of_memory_is_a_score(error, monkeypatch):
    assert measure_failing_with(error, monkeypatch) == (0, OUT_OF_MEMORY_BYTES)


@pytest.mark.parametrize("error", OTHER_ERRORS, ids=repr)
def test_any_other_error_ends_the_search(error, monkeypatch):
    with pytest.raises(type(error)):
        measure_failing_with(error, monkeypatch)
