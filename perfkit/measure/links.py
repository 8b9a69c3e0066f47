"""Measures a link's latency and bandwidth, whatever carries its messages."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from perfkit.formats.device_graph import Channel

_SMALL_BYTES = 4


class LinkSpeed(NamedTuple):
    """A link's measured bandwidth and latency."""

    bytes_per_ms: float
    latency_ms: float

    def as_channel(self) -> Channel:
        """Returns it in a device graph's units."""
        gibibits = 8 * self.bytes_per_ms * 1000 / 2**30
        return Channel(type="measured", bandwidth=gibibits, latency_ms=self.latency_ms)


def probe_link(send_ms: Callable[[int], float], large_bytes: int) -> LinkSpeed:
    """Times a small and a large message. `send_ms` returns the time of one with so many bytes."""
    latency_ms, large_ms = send_ms(_SMALL_BYTES), send_ms(large_bytes)
    # On a busy machine the small message can seem to take as long as the large one.
    return LinkSpeed(large_bytes / max(large_ms - latency_ms, large_ms / 10), latency_ms)
