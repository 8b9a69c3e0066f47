"""Divides each training step among its phases, without making a device wait.

A step is a row of marks, and the time between two marks belongs to the phase that the first began.
So the parts always add up to the step. A mark's time is when the host and every device had reached
it: on CUDA an event, read steps later. Work still queued is thus charged to the phase that queued
it, and a fetch that overlaps such work costs nothing.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

PARTS = ("data", "transfer", "forward", "backward", "optimizer", "other")
# PAUSED is no part of the step: perfkit's own memory meter starting or stopping, or a checkpoint's saving.
DATA, TRANSFER, FORWARD, BACKWARD, OPTIMIZER, OTHER, PAUSED = range(7)

Note = TypeVar("Note")
Mark = tuple[int, Sequence[Any], float]  # phase, an event for each device, the host's seconds


def event_recorders(devices: Iterable[torch.device]) -> list[Callable[[], Any]]:
    """For each device that runs behind the host, a function that puts an event in its queue."""

    def recorder(device: torch.device) -> Callable[[], Any]:
        return lambda: torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    return [recorder(device) for device in devices if device.type == "cuda"]


class StepClock(Generic[Note]):
    """Times the nested phases of steps. Each step carries a note, which comes back with its times."""

    def __init__(self, devices: Iterable[torch.device], paused: int = PAUSED) -> None:
        """The phases are the numbers below `paused`."""
        self._paused = paused
        self._recorders = event_recorders(devices)
        self.phases: list[int] = []  # Innermost last; empty between steps.
        self._marks: list[Mark] = []
        self._unread: deque[tuple[Note, list[Mark]]] = deque()
        self._latest: dict[int, tuple[Any, float]] = {}  # Each device's last event read, and its seconds.
        self._fault: Exception | None = None

    @property
    def phase(self) -> int | None:
        return self.phases[-1] if self.phases else None

    def begin(self, phase: int = OTHER) -> None:
        self.phases, self._marks = (
            [phase],
            [(phase, self._recorders and self._events(), time.perf_counter())],
        )

    def enter(self, phase: int) -> None:
        if phases := self.phases:
            phases.append(phase)
            self._marks.append((phase, self._recorders and self._events(), time.perf_counter()))

    def leave(self, then: int | None = None) -> None:
        """Returns to the phase around this one, which becomes `then` if that is given."""
        if phases := self.phases:
            if len(phases) > 1:
                del phases[-1]
            if then is not None:
                phases[-1] = then
            self._marks.append((phases[-1], self._recorders and self._events(), time.perf_counter()))

    def end(self, note: Note) -> None:
        self.leave()
        self._unread.append((note, self._marks))
        self.phases, self._marks = [], []

    def discard(self) -> None:
        self.phases, self._marks = [], []

    def finished(self, *, wait: bool = False) -> Iterator[tuple[Note, list[float]]]:
        """The steps that the devices have got through, each with its parts in milliseconds."""
        if self._fault:
            raise self._fault
        while self._unread:
            note, marks = self._unread[0]
            if self._recorders:
                # Every event is asked, since a step may switch streams.
                events = [event for mark in reversed(marks) for event in mark[1]]
                if wait:
                    for event in events:
                        event.synchronize()
                elif not all(event.query() for event in events):
                    return
                marks = list(self._as_the_devices_saw(marks))
            self._unread.popleft()
            parts = [0.0] * (self._paused + 1)
            phase, _, since = marks[0]
            for next_phase, _, at in marks:
                parts[phase] += (at - since) * 1000
                phase, since = next_phase, at
            yield note, parts[: self._paused]

    def _events(self) -> list[Any]:
        try:
            return [record() for record in self._recorders]
        except Exception as error:  # This runs inside the user's step; `finished` does not.
            self._fault, self._recorders = error, []
            return []

    def _as_the_devices_saw(self, marks: list[Mark]) -> Iterator[Mark]:
        reached = 0.0
        for phase, events, host in marks:
            for index, event in enumerate(events):
                before, seconds = self._latest.get(index, (None, host))
                if before is not None:
                    seconds += before.elapsed_time(event) / 1000
                # No event precedes its recording, which ties each device's clock to the host's.
                seconds = max(seconds, host)
                self._latest[index] = event, seconds
                reached = max(reached, seconds)
            yield phase, events, reached


class Stamp:
    """A moment on the host, and in a CUDA device's queue."""

    __slots__ = ("device", "event", "host")

    def __init__(self, device: torch.device | None = None) -> None:
        self.device, self.event = device, None
        if device is not None:
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))
        self.host = time.perf_counter()

    def ms_until(self, end: Stamp) -> float:
        """Returns the milliseconds until `end`: the larger of the host's and the device's."""
        return max((end.host - self.host) * 1e3, self.device_ms_until(end))

    def device_ms_until(self, end: Stamp) -> float:
        """Returns the device's milliseconds until `end`, without the host's wait for earlier work."""
        if self.event is None or end.event is None or self.device != end.device:
            return (end.host - self.host) * 1e3
        end.event.synchronize()
        return self.event.elapsed_time(end.event)
