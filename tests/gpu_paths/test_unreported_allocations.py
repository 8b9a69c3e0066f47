"""On MPS and under cudaMallocAsync, torch's profiler sees no allocation."""

import pytest
import torch

import perfkit
from perfkit.errors import PerfkitWarning
from perfkit.measure import capacity
from perfkit.measure.allocations import Timeline
from tests.support.budgets import Task, assert_same_training, rows, train
from tests.support.profiling import MemoryLogger


@pytest.fixture(scope="module")
def plain():
    return train(Task, rows(8))


@pytest.fixture(autouse=True)
def _unreported(plain, monkeypatch):
    monkeypatch.setattr(Timeline, "add_event", lambda *_: None)


def test_a_plan_is_made_from_the_tensors_sizes(plain, monkeypatch):
    logger = MemoryLogger()
    with pytest.warns(PerfkitWarning, match="allocator of cpu does not report"):
        planned = train(Task, rows(8), perfkit.ActivationCheckpointing(0.5, verify=True), logger=logger)
    assert_same_training(planned, plain)
    assert not {"checkpoint/measured_activation_mib", "verify/memory_cut"} & logger.points.keys()
    monkeypatch.undo()
    measured = train(Task, rows(), perfkit.ActivationCheckpointing(plan=planned.callback.plan))
    assert 0.2 < measured.activations[-1] / plain.activations[-1] < 0.6


def test_the_profiler_adds_up_the_tensors_and_logs_no_zero(plain):
    logger, profiler = MemoryLogger(), perfkit.StepProfiler(log_every=1)
    with pytest.warns(PerfkitWarning, match="a lower bound"):
        assert_same_training(train(Task, rows(8), extra=[profiler], logger=logger, measure=False), plain)
    for key, exact in {"activation_mib": plain.activations[-1], "peak_mib": plain.peaks[-1]}.items():
        figures = [*logger.values(f"memory/{key}"), profiler.summary[f"summary/{key}"]]
        assert all(0.85 * exact < mib * 2**20 <= exact for mib in figures)


def test_a_layer_benchmark_states_no_memory():
    result = perfkit.benchmark(torch.nn.Linear(4, 4), torch.ones(2, 4), runs=2, repeats=1)
    assert result.peak_bytes is None and result.activation_bytes is None


def test_mps_has_a_limit(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * 2**30)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 2**30)
    assert capacity.free_bytes("mps:0") == 9 * 2**30
