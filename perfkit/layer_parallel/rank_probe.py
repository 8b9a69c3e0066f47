"""Measures what the ranks' collectives cost, through the routines that a split model itself uses."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from perfkit.distributed.group import Group
from perfkit.formats.sizes import MIB
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.runtime.exchange import exchange
from perfkit.layer_parallel.runtime.gradients import BUCKET_BYTES, averaging
from perfkit.layer_parallel.runtime.layouts import Partition, layout_of
from perfkit.measure.links import probe_link
from perfkit.measure.timing import repeats_to_fill, time_calls

_MOVED_BYTES, _RUNS, _SMALL_REPEATS = 4 * MIB, 5, 10
_WORK_SIDE, _WAITS = 256, 40
_NS_PER_MS = 10**6


def probe_ranks(group: Group, work_ms: float) -> Machine:
    """Collective. Returns the same figures on all. `work_ms` is the usual time between two collectives."""

    def exchange_ms(nbytes: int) -> float:
        repeats = 1 if nbytes == _MOVED_BYTES else _SMALL_REPEATS
        return _slowest_ranks_ms(group, _exchange_of(group, nbytes), repeats)

    return Machine(
        devices=group.size,
        bandwidth=probe_link(exchange_ms, _MOVED_BYTES).bytes_per_ms,
        latency_ms=_after_work_ms(group, _exchange_of(group, 0), work_ms),
        reduce_bandwidth=2 * (group.size - 1) / group.size * BUCKET_BYTES / _averaging_ms(group),
    )


def _each_ranks_ms(group: Group, own_ms: float) -> list[float]:
    return [ns / _NS_PER_MS for (ns,) in group.all_gather_numbers([int(own_ms * _NS_PER_MS)])]


def _slowest_ranks_ms(group: Group, action: Callable[[], object], repeats: int = 1) -> float:
    action()
    own = statistics.median(time_calls(action, [group.device], repeats).ms for _ in range(_RUNS))
    return max(_each_ranks_ms(group, own))


def _exchange_of(group: Group, nbytes: int) -> Callable[[], object]:
    """Returns a move from a split by sample to one by channel, in which each rank sends about `nbytes`."""
    size = group.size
    shape, rows = (size, size * max(1, nbytes // 4 // (size - 1))), (1,) * size
    source, target = (layout_of(shape, rows, Partition(dim, range(size))) for dim in (0, 1))
    local = torch.ones(1, shape[1], dtype=torch.float32, device=group.device)
    return lambda: exchange(group, local, source, target)


def _after_work_ms(group: Group, action: Callable[[], object], work_ms: float) -> float:
    """Returns an action's mean time after equal work on all ranks, which they never finish quite together."""
    matrix = torch.ones(_WORK_SIDE, _WORK_SIDE, dtype=torch.float32, device=group.device)
    repeats = repeats_to_fill(work_ms, _slowest_ranks_ms(group, lambda: matrix @ matrix, _SMALL_REPEATS))
    times = []
    for _ in range(_WAITS):
        time_calls(lambda: matrix @ matrix, [group.device], repeats)
        times.append(time_calls(action, [group.device]).ms)
    return statistics.fmean(_each_ranks_ms(group, statistics.fmean(times)))


def _averaging_ms(group: Group) -> float:
    weight = torch.empty(BUCKET_BYTES // 4, dtype=torch.float32, device=group.device, requires_grad=True)
    weight.grad = torch.ones_like(weight)

    def average() -> None:
        with averaging(group, [(weight, group.form_group(range(group.size), "gradients"))]):
            pass

    return _slowest_ranks_ms(group, average)
