"""Counts the step's exchanges with other processes, whose results depend on those processes' whole batches.

An event during which the count rises belongs to the tail, whatever its ops and values show.
"""

from __future__ import annotations

_count = 0


def note_exchange() -> None:
    global _count
    _count += 1


def exchanges() -> int:
    return _count
