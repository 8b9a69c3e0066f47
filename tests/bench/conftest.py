import sys

import pytest

from perfkit.cli import main
from perfkit.measure import step_clock
from tests.bench.support import CLOCK


@pytest.fixture
def clock(monkeypatch):
    """The profiler's clock, moving only when a test's layer says so."""
    CLOCK.now = CLOCK.slowdown = 0.0
    monkeypatch.setattr(step_clock, "time", CLOCK)
    return CLOCK


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command, and gives its exit status and all that it said."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["perfkit", "bench", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        return ended.value.code, output.out + output.err

    return run
