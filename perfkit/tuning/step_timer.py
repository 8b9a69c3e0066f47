"""Times optimizer steps, as the mean of their batches, without making a GPU wait for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from perfkit.core.devices import synchronize
from perfkit.measure.step_clock import StepClock

_SHORT = 0.75  # of the usual size: an epoch's remainder, whose time does not scale


class TimedBatch(NamedTuple):
    """What the timer needs to know about a batch, besides its time."""

    size: float  # relative to the usual batch
    stage_ms: list[float] | None  # None if it did one-off work, such as planning
    ends_step: bool
    ends_epoch: bool


class TimedStep(NamedTuple):
    """The time of one optimizer step, scaled to one batch of the usual size."""

    ms: float
    stage_ms: list[float]


class StepTimer:
    """Times batches, and combines them into optimizer steps."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._clock: StepClock[TimedBatch] = StepClock(devices)
        self._without_events = [device for device in devices if device.type not in ("cpu", "cuda")]

    def begin(self) -> None:
        self._clock.begin()

    def end(self, batch: TimedBatch) -> None:
        synchronize(self._without_events)
        self._clock.end(batch)

    def take(self) -> list[TimedStep | None]:
        """Waits for the devices, and returns the steps since the last call. An untypical step is None."""
        steps: list[TimedStep | None] = []
        timed: list[tuple[TimedBatch, float]] = []
        for batch, parts in self._clock.finished(wait=True):
            timed.append((batch, sum(parts)))
            if batch.ends_step:
                steps.append(_step_of(timed))
                timed = []
        return steps


def _step_of(timed: list[tuple[TimedBatch, float]]) -> TimedStep | None:
    size = sum(batch.size for batch, _ in timed)
    stages = [batch.stage_ms for batch, _ in timed if batch.stage_ms is not None]
    if len(stages) < len(timed) or (timed[-1][0].ends_epoch and size < _SHORT * len(timed)):
        return None
    return TimedStep(sum(ms for _, ms in timed) / size, [sum(ms) / size for ms in zip(*stages, strict=True)])
