"""Measures what the ranks' collectives cost, through the routines that a split model itself uses."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from perfkit.distributed.groups import everyone, numbers_of_all
from perfkit.formats.sizes import MIB
from perfkit.layer_parallel.planning.machine import Machine
from perfkit.layer_parallel.runtime.exchange import exchange
from perfkit.layer_parallel.runtime.gradients import BUCKET_BYTES, averaging
from perfkit.layer_parallel.runtime.layouts import Cut, layout_of
from perfkit.measure.timing import repeats_to_fill, time_calls

_MOVED_BYTES, _RUNS, _SMALL_REPEATS = 4 * MIB, 5, 10
_WORK_SIDE, _WAITS = 256, 40
_NS_PER_MS = 10**6


def _slowest_ranks_ms(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    action()
    own = statistics.median(time_calls(action, [device], repeats).ms for _ in range(_RUNS))
    return max(numbers_of_all([int(own * _NS_PER_MS)]))[0] / _NS_PER_MS


def _exchange_of(columns: int, device: torch.device) -> Callable[[], object]:
    """From a split by sample to one by channel: each rank sends each other `columns` floats."""
    world = dist.get_world_size()
    shape, rows = (world, world * columns), (1,) * world
    source, target = (layout_of(shape, rows, Cut(dim, range(world))) for dim in (0, 1))
    local = torch.ones(1, shape[1], dtype=torch.float32, device=device)
    return lambda: exchange(local, source, target)


def _after_work_ms(action: Callable[[], object], device: torch.device, work_ms: float) -> float:
    """Its mean time when it follows equal work on all ranks, which they never finish at quite one time."""
    matrix = torch.ones(_WORK_SIDE, _WORK_SIDE, dtype=torch.float32, device=device)
    repeats = repeats_to_fill(work_ms, _slowest_ranks_ms(lambda: matrix @ matrix, device, _SMALL_REPEATS))
    times = []
    for _ in range(_WAITS):
        time_calls(lambda: matrix @ matrix, [device], repeats)
        times.append(time_calls(action, [device]).ms)
    everyones = numbers_of_all([int(statistics.fmean(times) * _NS_PER_MS)])
    return statistics.fmean(own[0] for own in everyones) / _NS_PER_MS


def _averaging_ms(device: torch.device) -> float:
    weight = torch.empty(BUCKET_BYTES // 4, dtype=torch.float32, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)

    def average() -> None:
        with averaging([(weight, everyone("gradients"))]):
            pass

    return _slowest_ranks_ms(average, device)


def probe_ranks(device: torch.device, work_ms: float) -> Machine:
    """Every rank calls it, and gets the same figures. `work_ms` is the usual time between two collectives."""
    world = dist.get_world_size()
    columns = _MOVED_BYTES // 4 // (world - 1)
    small, large = _exchange_of(1, device), _exchange_of(columns, device)
    small_ms, large_ms = _slowest_ranks_ms(small, device, _SMALL_REPEATS), _slowest_ranks_ms(large, device)
    return Machine(
        devices=world,
        bandwidth=_MOVED_BYTES / max(large_ms - small_ms, large_ms / 10),
        latency_ms=_after_work_ms(small, device, work_ms),
        reduce_bandwidth=2 * (world - 1) / world * BUCKET_BYTES / _averaging_ms(device),
    )
