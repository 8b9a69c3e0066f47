"""glibc's heap: what is free in it, and the size from which it maps each block on its own."""

from __future__ import annotations

import bisect
import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perfkit.formats.sizes import MIB

_M_MMAP_THRESHOLD = -3
_PAGE = 4096
_LOWEST, _HIGHEST = 128 * 2**10, 32 * MIB  # where glibc's own adjustment of the threshold begins and ends


class Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, the statistics of its heap."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


@functools.cache
def _glibc() -> Any:
    library: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
    if not hasattr(library, "mallinfo2"):
        return None
    library.mallinfo2.restype, library.malloc.restype = Mallinfo, ctypes.c_void_p
    library.malloc.argtypes, library.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    return library


def free_heap_bytes() -> int:
    """Returns the freed memory that glibc keeps. It counts against a `ulimit`, but can still be used."""
    return int(_glibc().mallinfo2().fordblks) if _glibc() else 0


def used_heap_bytes() -> int | None:
    """Returns what the process has allocated through glibc, or None with another allocator.

    glibc walks its free lists for this, which can take a millisecond.
    """
    heap = _glibc() and _glibc().mallinfo2()
    return int(heap.uordblks + heap.hblkhd) if heap and heap.arena else None


def peak_resident_bytes() -> int:
    """Returns the most memory that the process has had so far, on Linux."""
    import resource  # Windows has none.

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def tensors_mapped_apart(room: float) -> Iterator[None]:
    """Lowers glibc's mmap threshold within the block, so that freed tensors leave no holes in the heap.

    glibc has no call that reads the threshold, so the value to restore is measured.
    """
    if not _glibc():
        yield
        return
    # Measuring can leave a hole of the size that it tries, so it tries no more than a little of the room.
    sizes = range(0, int(min(_HIGHEST - _PAGE, max(room / 32, 2 * _LOWEST))), _PAGE)
    _is_mapped(sizes[-1])  # Unless the user has fixed the threshold, glibc now raises it above these sizes.
    found = bisect.bisect_left(sizes, True, lo=_LOWEST // _PAGE, key=_is_mapped)
    threshold = sizes[found] if found < len(sizes) else _HIGHEST
    if threshold > _LOWEST:
        _glibc().mallopt(_M_MMAP_THRESHOLD, _LOWEST)
    try:
        yield
    finally:
        if threshold > _LOWEST:
            _glibc().mallopt(_M_MMAP_THRESHOLD, threshold)


def _is_mapped(size: int) -> bool:
    """Whether glibc maps a block of this size on its own, once the heap's holes are used up."""
    glibc, blocks = _glibc(), []
    before = now = glibc.mallinfo2()
    while now.hblks <= before.hblks and now.arena <= before.arena and (block := glibc.malloc(size)):
        blocks.append(block)
        now = glibc.mallinfo2()
    for block in reversed(blocks):
        glibc.free(block)
    return bool(now.hblks > before.hblks)
