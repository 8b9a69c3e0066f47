"""The internals of torch's profiler: allocation events alone, and the ops of a profile."""

from __future__ import annotations

import ctypes
import functools
import gc
import operator
import os
import sys
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import torch

from perfkit._torch.release import private

named_scope = private("torch._C._profiler:_RecordFunctionFast")  # It calls no op, unlike `record_function`.
_while_enabled = ExitStack()
_name_of = functools.cache(str)


class _Profiles:
    """Finds torch's profile objects. It searches the heap only when their number may have changed."""

    def __init__(self) -> None:
        self._references, self._found = 0, list[weakref.ref[Any]]()

    def alive(self) -> list[Any]:
        kind = torch.autograd.profiler.profile
        references = sys.getrefcount(kind)  # Each instance holds one.
        if references != self._references or not all(found() for found in self._found):
            self._found = [weakref.ref(item) for item in gc.get_referrers(kind) if isinstance(item, kind)]
            self._references = references
        return [found() for found in self._found]


_profiles = _Profiles()


def is_running() -> bool:
    """Whether a torch profiler is running, or is in its schedule's warm-up, which no flag shows.

    Starting a second profiler during that warm-up can crash the first.
    """
    if torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        return True
    return any(
        each.enabled and each.entered and not each.profiling_start_time_ns for each in _profiles.alive()
    )


def start_logging_allocations() -> None:
    profiler = torch._C._profiler
    shapes, memory, stacks, flops, modules = False, True, False, False, False
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.KINETO, shapes, memory, stacks, flops, modules, profiler._ExperimentalConfig()
    )
    activities = {profiler.ProfilerActivity.CPU}
    # Kineto reads this once, and otherwise prints two lines each time it starts.
    level_was_given = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        torch._C._autograd._prepare_profiler(config, activities)
        # No code here opens this scope, so only allocations are recorded, at little cost.
        scopes = {profiler.RecordScope.LITE_INTERPRETER}
        torch._C._autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]
    finally:
        if not level_was_given:
            del os.environ["KINETO_LOG_LEVEL"]
    _mute_native_warnings()


def stop_logging_allocations() -> list[tuple[int, int, str]]:
    """Stops logging, and returns each event's address, bytes and device. A release has negative bytes."""
    with _while_enabled:
        if not torch._C._autograd._profiler_enabled():  # Another profiler has stopped it.
            return []
        results = torch._C._autograd._disable_profiler()
    allocation = torch._C._profiler._ExtraFields_Allocation
    events = sorted(results.experimental_event_tree(), key=operator.attrgetter("start_time_ns"))
    fields = map(operator.attrgetter("extra_fields"), events)
    return [(each.ptr, each.alloc_size, _name_of(each.device)) for each in fields if type(each) is allocation]


def events_of(profile: torch.autograd.profiler.profile) -> list[Any]:
    """Returns a finished profile's raw events, which cost far less than `function_events`."""
    return profile.kineto_results.events()  # type: ignore[union-attr]


def _mute_native_warnings() -> None:
    """Silences the line that the allocator logs when a block older than the profile is freed."""
    if (level := _native_log_level()) is not None:
        _while_enabled.callback(setattr, level, "value", level.value)
        level.value = max(level.value, 2)


@functools.cache
def _native_log_level() -> ctypes.c_int | None:
    with suppress(OSError, ValueError):  # Where the flag cannot be reached, the line is only noise.
        return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    return None
