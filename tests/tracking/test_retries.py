"""When the writer tries again and when it gives up, on a clock that the test moves."""

import os
from types import SimpleNamespace

import pytest

from perfkit.tracking import retries
from perfkit.tracking.retries import GIVE_UP_S, GiveUpTimer, retry_delay

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


@pytest.fixture
def expires_after(monkeypatch):
    """Lets time pass, and gives the seconds until the timer expires, or None."""
    clock = SimpleNamespace(now=0.0, cpu=0.0, thread_time=lambda: 0.0)
    clock.monotonic, clock.process_time = lambda: clock.now, lambda: clock.cpu
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setenv(TIMEOUT, "30")

    def expires_after(timer, seconds, cpu_share=0.0):
        for tick in range(1, 10 * seconds):
            clock.now, clock.cpu = clock.now + 0.1, clock.cpu + 0.1 * cpu_share
            if timer.has_expired():
                return tick / 10
        return None

    return expires_after


def test_a_silent_store_is_given_up_on(expires_after):
    timer = GiveUpTimer()
    timer.needs_store = True
    assert expires_after(timer, 60) == pytest.approx(GIVE_UP_S, abs=0.2)


def test_an_upload_is_given_up_on_only_when_it_has_stood_still_for_as_long_as_its_size_allows(expires_after):
    timer = GiveUpTimer()
    timer.failed()  # An outage came before it.
    with timer.uploading(1000 * 2**20):
        assert os.environ[TIMEOUT] == "1120"
        assert expires_after(timer, 5000, cpu_share=1e-4) is None
        assert 1120 <= expires_after(timer, 5000) + 10 < 1150
    assert os.environ[TIMEOUT] == "30" and not timer.has_expired()


def test_an_upload_that_timed_out_is_not_waited_for_again(expires_after):
    timer = GiveUpTimer()
    with pytest.raises(TimeoutError), timer.uploading(0):
        assert expires_after(timer, 120) is None
        raise TimeoutError
    assert timer.has_expired()


def test_tries_become_rarer():
    for failures, longest in [(1, 1), (2, 2), (3, 4), (5, 16), (6, 30), (10_000, 30)]:
        assert 0.8 * longest <= retry_delay(failures, permanent=False) <= longest
    assert retry_delay(2, permanent=True) >= 240
