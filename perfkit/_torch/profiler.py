"""The internals of torch's profiler: allocation events alone, and the ops of a profile."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from perfkit._torch.release import private

named_scope = private("torch._C._profiler:_RecordFunctionFast")  # It calls no op, unlike `record_function`.
_while_enabled = ExitStack()


def is_running() -> bool:
    return torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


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
    """The address, bytes and device of each event, in order. A release has negative bytes."""
    with _while_enabled:
        if not torch._C._autograd._profiler_enabled():  # Another profiler has stopped it.
            return []
        results = torch._C._autograd._disable_profiler()
    allocation = torch._C._profiler._EventType.Allocation
    events = [event for event in results.experimental_event_tree() if event.tag == allocation]
    fields: Iterator[Any] = (e.extra_fields for e in sorted(events, key=lambda event: event.start_time_ns))
    return [(each.ptr, each.alloc_size, str(each.device)) for each in fields]


def events_of(profile: torch.autograd.profiler.profile) -> list[Any]:
    """A finished profile's raw events, which cost far less than `function_events`."""
    return profile.kineto_results.events()  # type: ignore[union-attr]


def _mute_native_warnings() -> None:
    """The allocator logs a line each second in which a block older than the profile is freed."""
    with suppress(OSError, ValueError):  # Where the flag cannot be reached, the line is only noise.
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
        _while_enabled.callback(setattr, level, "value", level.value)
        level.value = max(level.value, 2)
