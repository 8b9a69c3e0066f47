"""Notices that an untouched step has grown, for a few microseconds a step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from perfkit._torch.autograd import wrap_backward
from perfkit.measure.heap import peak_resident_bytes, used_heap_bytes
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import Shapes, is_covered
from perfkit.patches import Patches
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.step import RecordedStep

_HEAP_BYTES_PER_OP = 4096  # for autograd's nodes and Python's objects, generously
_HOST_NOISE_BYTES = 256 * 2**10
_FAR_BELOW = 0.5


def _watchable_devices(planner: Planner) -> list[str]:
    """Returns the step's devices, if their allocators can all be asked what is in use."""
    devices = planner.graph.devices
    gpus = [device for device in devices if device.startswith("cuda")]
    return gpus or (devices if devices == ["cpu"] and _has_glibc() else [])


@functools.cache
def _has_glibc() -> bool:
    return used_heap_bytes() is not None


def most_held_by(planner: Planner) -> int:
    """Returns a bound on what a `WatchedStep` would see of this traced step."""
    return planner.plain.activation_bytes + _HEAP_BYTES_PER_OP * len(planner.graph.ops)


def watched_step(planner: Planner, room: MemoryHeadroom, compiler: float | None) -> RecordedStep | None:
    """Returns the cheapest step that would show growth, or None if the devices cannot be watched."""
    if not (devices := _watchable_devices(planner)):
        return None
    ceiling = room.ceiling("cpu")
    if devices == ["cpu"] and (resident := peak_resident_bytes()) < _FAR_BELOW * ceiling:
        return RoomyStep(resident, ceiling, compiler)
    return WatchedStep(devices, compiler)


class RoomyStep(RecordedStep):
    """A step on the host, in a process that has stayed far below the limit with all that it holds."""

    def __init__(self, resident_bytes: int, ceiling: float, compiler: float | None) -> None:
        super().__init__(compiler=compiler)
        self._before, self._ceiling = resident_bytes, ceiling

    def is_still_roomy(self) -> bool:
        return peak_resident_bytes() < _FAR_BELOW * self._ceiling

    def bytes_if_over(self) -> int:
        """Returns what the step has added to the process, if that may have passed the limit, or else 0."""
        resident = peak_resident_bytes()
        return resident - self._before if resident > self._ceiling else 0


class WatchedStep(RecordedStep):
    """A step with no tape. `held_bytes` is the most that it had added as a forward pass ended."""

    def __init__(self, devices: list[str], compiler: float | None) -> None:
        super().__init__(compiler=compiler)
        self._devices, self._is_in_forward = devices, True
        self.held_bytes = self.lasting_bytes = 0

    def _start(self, stack: ExitStack) -> None:
        super()._start(stack)
        wrap_backward(patches := Patches(), self._before_backward)
        stack.callback(patches.undo)
        stack.callback(self._end)
        self._at_the_start = self._most = self._in_use()

    def _end(self) -> None:
        """What stays, such as a module that the step has imported, is no growth of the step."""
        self.lasting_bytes = max(0, self._in_use() - self._at_the_start)
        self.held_bytes = self._most - self._at_the_start - self.lasting_bytes

    def _in_use(self) -> int:
        if self._devices == ["cpu"]:
            return used_heap_bytes() or 0
        # `memory_allocated` would first flatten and sort all the statistics.
        statistics = map(torch.cuda.memory_stats_as_nested_dict, self._devices)
        return sum(each["allocated_bytes"]["all"]["current"] for each in statistics if each)

    def after_forward(self) -> None:
        self._most, self._is_in_forward = max(self._most, self._in_use()), False

    def _before_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_forward:
            self._most = max(self._most, self._in_use())
        return run(*args, **kwargs)


class WatchedSteps:
    """What earlier `WatchedStep`s have held, by which a later one is judged."""

    def __init__(self) -> None:
        self._count = self._held_bytes = 0  # the most by a step that is known to fit
        self._shapes: list[Shapes] = []  # of the largest batches among them

    def is_too_large(
        self, step: WatchedStep, shapes: Shapes, planner: Planner, room: MemoryHeadroom, plain_bytes: int
    ) -> bool:
        """Whether the step may have passed the limit. `planner` and `room` are the largest trace's."""
        self._count += 1
        if self._count == 1:  # Its gradients and the optimizer's state came after forward, and stayed.
            made_later = room.costs.weights.total() + room.costs.optimizer_state.total()
            self._held_bytes, self._shapes = step.held_bytes + min(step.lasting_bytes, made_later), [shapes]
            return False
        # Only a trace tells what a larger batch should hold.
        is_larger = not is_covered(shapes, self._shapes)
        usual = max(self._held_bytes, most_held_by(planner) if is_larger else 0)
        limit = min(room.limits(planner.graph.devices, plain_bytes))
        is_over = step.held_bytes > usual * max(1.0, limit / max(plain_bytes, 1)) + _HOST_NOISE_BYTES
        # After one that is over a trace will tell, and if that fits, this much is allowed from then on.
        held_bytes = step.held_bytes if is_over else min(step.held_bytes, most_held_by(planner))
        if self._count == 2:
            self._held_bytes, self._shapes = held_bytes, [shapes]
        elif is_over or is_larger:
            self._held_bytes = max(self._held_bytes, held_bytes)
            self._shapes = [shapes, *(each for each in self._shapes if not is_covered(each, [shapes]))]
        return is_over
