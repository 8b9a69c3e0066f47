import pytest

from perfkit.measure import step_clock
from perfkit.profiler import fit_clock
from tests.support.profiling import FakeTime


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(step_clock, "time", fake)
    monkeypatch.setattr(fit_clock, "time", fake)
    return fake
