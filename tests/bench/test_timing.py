import gc

import pytest
import torch

from perfkit.measure import timing
from perfkit.measure.device_probe import probe_device
from perfkit.measure.timing import median_ms, time_calls, time_stages

CPU = [torch.device("cpu")]


def test_each_stage_gets_its_own_time(clock):
    rows = time_stages([lambda: clock.spend(1), lambda: clock.spend(5)], CPU, repeats=3)
    assert rows == [pytest.approx([1, 5])] * 3


def test_queued_work_counts_once_the_device_has_done_it(clock, monkeypatch):
    queue = []

    def launch():
        clock.spend(1)
        queue.append(9)

    def wait(devices):
        while devices and queue:
            clock.spend(queue.pop())

    monkeypatch.setattr(timing, "synchronize", wait)
    devices = [torch.device("mps")]
    queue.append(1000)  # Earlier work is not charged.
    assert time_calls(launch, devices, repeats=4) == pytest.approx((10, 1))
    assert time_stages([launch, lambda: clock.spend(2)], devices) == [pytest.approx([10, 2])]


def test_the_median_leaves_out_warm_up_and_a_stall(clock):
    costs = iter([500, 2, 2, 90, 2, 2])
    assert median_ms(lambda: clock.spend(next(costs)), CPU) == pytest.approx(2)


def test_collection_is_off_only_while_timing():
    seen = []
    with pytest.raises(ZeroDivisionError):
        time_calls(lambda: seen.append(gc.isenabled()) or 1 / 0, CPU)
    assert seen == [False] and gc.isenabled()


def test_the_cpu_does_not_run_behind_the_host():
    described, behind = probe_device(CPU[0], torch.float32)
    assert described.peak_gflops > 0 and not behind
