"""What perfkit assumes of torch's profiler."""

from __future__ import annotations

import torch

from perfkit._torch import profiler


def check_allocations_are_logged_in_order() -> None:
    assert not profiler.is_running()
    profiler.start_logging_allocations()
    try:
        assert profiler.is_running()
        kept = torch.empty(100, dtype=torch.uint8)
        address = torch.UntypedStorage(200).data_ptr()
    finally:
        events = profiler.stop_logging_allocations()
    assert events == [(kept.data_ptr(), 100, "cpu"), (address, 200, "cpu"), (address, -200, "cpu")]


def check_a_schedules_warm_up_counts_as_running() -> None:
    schedule, running = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=2), []
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule
    ) as profile:
        for _ in range(7):
            running.append(profiler.is_running())
            profile.step()
    assert running == [False, True, True, False, True, True, False] and not profiler.is_running()


def check_a_profile_has_ops_with_their_arguments() -> None:
    tensor = torch.ones(2, 3, requires_grad=True)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert profiler.is_running()
        with profiler.named_scope("mark"):
            pass
        tensor.cumsum(1)
    events = {event.name(): event for event in profiler.events_of(profile)}
    mark, op = events["mark"], events["aten::cumsum"]
    assert op.shapes()[0] == [2, 3] and op.concrete_inputs()[1] == 1 and op.sequence_nr() >= 0
    assert mark.end_ns() <= op.start_ns() and mark.start_thread_id() == op.start_thread_id()
