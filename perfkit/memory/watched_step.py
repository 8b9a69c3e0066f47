"""Notices that an untouched step has grown, for a few microseconds a step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from perfkit._torch.autograd import wrap_backward
from perfkit.measure.heap import used_heap_bytes
from perfkit.memory.plan_cache import Traces
from perfkit.patches import Patches
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.step import RecordedStep

_HEAP_BYTES_PER_OP = 4096  # for autograd's nodes and Python's objects, generously


def watchable_devices(traces: Traces) -> list[str]:
    """Returns the step's devices, if their allocators can all be asked what is in use."""
    devices = traces.largest[0].graph.devices if traces.largest else []
    gpus = [device for device in devices if device.startswith("cuda")]
    return gpus or (devices if devices == ["cpu"] and _has_glibc() else [])


@functools.cache
def _has_glibc() -> bool:
    return used_heap_bytes() is not None


def most_held_by(planner: Planner) -> int:
    """Returns a bound on what a `WatchedStep` would see of this traced step."""
    return planner.plain.activation_bytes + _HEAP_BYTES_PER_OP * len(planner.graph.ops)


class WatchedStep(RecordedStep):
    """A step with no tape. `held_bytes` is the most that it had added as a forward pass ended."""

    def __init__(self, devices: list[str], compiler: float | None) -> None:
        super().__init__(compiler=compiler)
        self._devices, self.held_bytes, self._is_in_forward = devices, 0, True

    def _start(self, stack: ExitStack) -> None:
        super()._start(stack)
        wrap_backward(patches := Patches(), self._before_backward)
        stack.callback(patches.undo)
        stack.callback(self._end)
        self._at_the_start = self._most = self._in_use()

    def _end(self) -> None:
        """What stays, such as a module that the step has imported, is no growth of the step."""
        self.held_bytes = self._most - max(self._at_the_start, self._in_use())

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
