"""Notices memory that grows step after step, from readings that cost microseconds."""

from __future__ import annotations

import ctypes
import itertools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.sizes import MIB
from perfkit.measure.heap import Mallinfo
from perfkit.measure.memory import bytes_by_device

_READINGS, _FEWEST_READINGS = 20, 10
_RISING_SHARE = 0.8
_LEAST_GROWTH = 8 * MIB  # over the readings
# Readings spread out as the fit goes on, so that a slow leak adds up.
_SPREAD, _MOST_BATCHES_BETWEEN = 32, 256
_TIME_SHARE, _FREE_S = 0.0005, 0.01  # A reading is slow where the heap is in many pieces.


@dataclass(frozen=True)
class MemoryGrowth:
    """A leak: where memory grows, how fast, and for how many steps it has."""

    device: str
    bytes_per_step: float
    steps: int


class LeakDetector:
    """Reads the memory in use now and then, and sets `found` once it has risen steadily."""

    def __init__(self, devices: Sequence[torch.device], host_bytes: Callable[[], int] | None = None) -> None:
        """`host_bytes` reads the host's memory in use. By default that is the whole heap's."""
        self._cuda = [device for device in devices if device.type == "cuda"]
        self._readings: dict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=_READINGS))
        self.due_batch = 0
        self._due_at = time.perf_counter() - _FREE_S / _TIME_SHARE
        self._read_host = host_bytes or _heap_reader()
        self.found: MemoryGrowth | None = None

    def look(self, batches: int, batch: Any) -> None:
        """Takes a reading, if one is due. Call it at the same point of each batch."""
        began = time.perf_counter()
        # The first readings are taken whatever they cost, or a short fit's verdict would depend on the clock.
        if batches < self.due_batch or (began < self._due_at and len(self._readings["cpu"]) == _READINGS):
            return
        self.due_batch = batches + min(max(1, batches // _SPREAD), _MOST_BATCHES_BETWEEN)
        levels = {str(device): torch.cuda.memory_allocated(device) for device in self._cuda}
        levels["cpu"] = self._read_host()
        in_batch = bytes_by_device(distinct_storages(tensors_in(batch)))  # Ever longer batches are no leak.
        for device, level in levels.items():
            self._readings[device].append((batches, level - in_batch[device]))
        self.judge(_READINGS)
        self._due_at += (time.perf_counter() - began) / _TIME_SHARE

    def judge(self, fewest: int = _FEWEST_READINGS) -> None:
        for device, readings in self._readings.items():
            if self.found or len(readings) < fewest:
                continue
            rises = [(b[1] - a[1], b[0] - a[0]) for a, b in itertools.pairwise(readings)]
            rate = statistics.median(rise / steps for rise, steps in rises)
            # Python's own objects move the heap by a few bytes, which is no rise.
            steady = sum(rise / steps > rate / 10 for rise, steps in rises) >= _RISING_SHARE * len(rises)
            if steady and statistics.median(rise for rise, _ in rises) * len(rises) >= _LEAST_GROWTH:
                self.found = MemoryGrowth(device, rate, readings[-1][0] - readings[0][0])


def _heap_reader() -> Callable[[], int]:
    if (mallinfo := _glibcs_count()) is None:
        return lambda: int(psutil.Process().memory_info().rss)
    return lambda: int((heap := mallinfo()).uordblks + heap.hblkhd)


def _glibcs_count() -> Any:
    """Returns glibc's `mallinfo2`, or None where torch's tensors come from another allocator.

    Its bytes in use are exact, while RSS stands still as a leak fills freed memory.
    """
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if psutil.LINUX else None
    if mallinfo is None:
        return None
    mallinfo.restype = Mallinfo
    before = mallinfo()
    probe = torch.UntypedStorage(MIB, device="cpu")
    after = mallinfo()
    seen = after.uordblks + after.hblkhd - before.uordblks - before.hblkhd
    return mallinfo if seen > probe.nbytes() / 2 else None
