"""Every tensor allocation and release, in order, from the memory events of torch's profiler.

They are exact on CPU and CUDA, and include kernels' workspaces. The process's RSS is neither.
"""

from __future__ import annotations

import atexit
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from perfkit._torch import profiler
from perfkit._torch.tensors import address_of
from perfkit.core.collector import without_collecting

# A mark is an allocation or its release, known again by its address and its odd size. `record_function`
# would not do: a scope that opens in one profile and closes in the next writes to freed memory.
_MARK_SIZES = range(20_001, 22_001, 2)
_unread_marks: dict[tuple[int, int], deque[int]] = defaultdict(deque)
_mark_numbers = itertools.count()
_allocated: list[torch.UntypedStorage] = []  # by the last mark, for the next one to release
_open_logs: list[AllocationLog] = []
# Each is called before a log starts, so that perfkit's other user of torch's profiler can stop it.
start_listeners: list[Callable[[], None]] = []


@dataclass(slots=True, eq=False)
class Allocation:
    """One allocation. `born` and `freed` are positions in the timeline."""

    address: int
    nbytes: int
    device: str
    born: int
    freed: int | None = None


@dataclass
class Timeline:
    """The allocations, releases and marks of one log, numbered in order."""

    length: int = 0
    has_gaps: bool = False  # Another profiler took over for a while.
    blocks: list[Allocation] = field(default_factory=list)
    marks: dict[int, int] = field(default_factory=dict)  # mark -> position
    _at_address: dict[int, list[Allocation]] = field(default_factory=lambda: defaultdict(list))

    def add_mark(self, mark: int) -> None:
        self.marks[mark] = self.length
        self.length += 1

    def add_event(self, address: int, nbytes: int, device: str) -> None:
        earlier = self._at_address[address]
        if nbytes > 0:
            earlier.append(Allocation(address, nbytes, device, self.length))
            self.blocks.append(earlier[-1])
        elif earlier and earlier[-1].freed is None:  # Otherwise it was allocated before the log began.
            earlier[-1].freed = self.length
        self.length += 1

    def block_at(self, address: int, position: int) -> Allocation | None:
        """The block that was live at that address and position, if it was allocated in this timeline."""
        block = next((b for b in reversed(self._at_address.get(address, ())) if b.born <= position), None)
        return block if block and (block.freed is None or block.freed >= position) else None

    def levels(self, spans: Iterable[tuple[int, int | None, int]]) -> np.ndarray:
        """Live bytes at each position, given (from, until, bytes) spans."""
        changes = np.zeros(self.length + 1, dtype=np.int64)
        for start, end, nbytes in spans:
            changes[start] += nbytes
            changes[self.length if end is None else end] -= nbytes
        return np.cumsum(changes[:-1])


class AllocationLog:
    """Records a `Timeline` from `start` to `stop`. Logs may overlap: they share torch's one profiler."""

    def __init__(self) -> None:
        self._timeline = Timeline()

    def start(self) -> bool:
        """Starts logging, or returns False if a profiler that is not perfkit's runs."""
        for listener in start_listeners:
            listener()
        if _open_logs:
            _drain()
        elif profiler.is_running():
            return False
        profiler.start_logging_allocations()
        _open_logs.append(self)
        self.mark()
        return True

    def mark(self) -> int:
        """Returns a mark, which the timeline will map to the present position."""
        mark = next(_mark_numbers)
        if _open_logs:
            try:
                storage, sign = _allocated.pop(), -1
            except IndexError:
                storage, sign = torch.UntypedStorage(_MARK_SIZES[mark % len(_MARK_SIZES)], device="cpu"), 1
            _unread_marks[address_of(storage), sign * storage.nbytes()].append(mark)
            if sign > 0:
                _allocated.append(storage)
        return mark

    def stop(self) -> Timeline:
        if self in _open_logs:
            try:
                self.mark()
                _drain()
            finally:
                _open_logs.remove(self)
            if _open_logs:
                profiler.start_logging_allocations()
        return self._timeline


@atexit.register
def _stop_all() -> None:
    """Stops every log, because torch crashes at exit if its profiler still runs."""
    for log in list(_open_logs):
        log.stop()


@without_collecting()  # It makes an object for each event, and no garbage.
def _drain() -> None:
    _allocated.clear()
    timelines = [log._timeline for log in _open_logs]
    for address, nbytes, device in profiler.stop_logging_allocations():
        if marks := _unread_marks.get((address, nbytes)):
            mark = marks.popleft()
            for timeline in timelines:
                timeline.add_mark(mark)
        else:
            for timeline in timelines:
                timeline.add_event(address, nbytes, device)
    for log in _open_logs:
        log._timeline.has_gaps |= any(_unread_marks.values())
    _unread_marks.clear()
