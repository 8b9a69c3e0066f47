import pytest

from perfkit.measure import step_clock
from tests.bench.support import CLOCK


@pytest.fixture
def clock(monkeypatch):
    """The profiler's clock, moving only when a test's layer says so."""
    CLOCK.now = 0.0
    monkeypatch.setattr(step_clock, "time", CLOCK)
    return CLOCK
