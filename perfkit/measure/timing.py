"""The timing routine: code that can be run again at will, on the profiler's clock."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from perfkit.core.collector import without_collecting
from perfkit.core.devices import synchronize
from perfkit.measure.step_clock import StepClock

Action = Callable[[], object]
_MOST_REPEATS = 10_000


class Timing(NamedTuple):
    """The milliseconds that one call takes."""

    ms: float  # until the devices have done what it gave them
    host_ms: float  # until it returns


def time_when_idle(devices: Collection[torch.device]) -> float:
    """Returns the host's time in seconds, once the devices have finished their work."""
    synchronize(devices)
    return time.perf_counter()


def time_stages(
    stages: Sequence[Action], devices: Sequence[torch.device], repeats: int = 1
) -> list[list[float]]:
    """Runs up to six stages in order, `repeats` times: a row for each time, with each stage's milliseconds.

    CUDA is timed by events, and is not made to wait between stages.
    """
    clock: StepClock[None] = StepClock(devices)
    without_events = [device for device in devices if device.type not in ("cpu", "cuda")]
    synchronize(devices)
    with without_collecting():  # as in `timeit`
        for _ in range(repeats):
            clock.begin()
            for phase, stage in enumerate(stages):
                clock.leave(then=phase)
                stage()
                if without_events:
                    synchronize(without_events)
            clock.end(None)
    return [parts[: len(stages)] for _, parts in clock.finished(wait=True)]


def time_calls(action: Action, devices: Sequence[torch.device], repeats: int = 1) -> Timing:
    """Times `repeats` calls back to back, so that the clock and the wait for devices cost only once."""

    def calls() -> None:
        for _ in range(repeats):
            action()

    synchronize(devices)
    queued = [device for device in devices if device.type != "cpu"]
    ((host_ms, waiting_ms),) = time_stages([calls, lambda: synchronize(queued)], ())
    return Timing((host_ms + waiting_ms) / repeats, host_ms / repeats)


def repeats_to_fill(run_ms: float, call_ms: float) -> int:
    return min(math.ceil(run_ms / max(call_ms, 1e-6)), _MOST_REPEATS) or 1


def median_ms(
    action: Action, devices: Sequence[torch.device], *, warmup: int = 1, runs: int = 5, run_ms: float = 1.0
) -> float:
    """Returns a call's median time. A short action is repeated, so that each run lasts about `run_ms`."""
    for _ in range(warmup):
        action()
    first_ms = time_calls(action, devices).ms
    repeats = repeats_to_fill(run_ms, first_ms)
    times = [first_ms] if repeats == 1 else []
    times += [time_calls(action, devices, repeats).ms for _ in range(runs - len(times))]
    return statistics.median(times)
