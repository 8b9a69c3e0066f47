"""The link between this machine's devices, for planning without a running job."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from perfkit.formats.sizes import MIB
from perfkit.measure.device_probe import probe_link
from perfkit.measure.timing import median_ms

_LARGE_BYTES = 16 * MIB


def measure_local_link(device: torch.device) -> tuple[float, float]:
    """Bytes a millisecond, and latency in ms: between two GPUs, a lone GPU and its host, or two CPU ranks."""
    if device.type == "cuda":
        peer = torch.device("cuda", 1) if torch.cuda.device_count() > 1 else torch.device("cpu")
        channel = probe_link(torch.device("cuda", 0), peer)
        return channel.bandwidth * 2**30 / 8 / 1000, channel.latency_ms
    groups = _two_gloo_ranks()

    def exchange_ms(nbytes: int) -> float:
        buffers = torch.zeros(2, 2, 2 * nbytes, dtype=torch.uint8)  # Each rank keeps half.

        def exchange() -> None:
            pairs = zip(groups, buffers, strict=True)
            for work in [group.alltoall_base(received, sent, [], []) for group, (received, sent) in pairs]:
                work.wait()

        return median_ms(exchange, [device])

    latency_ms, large_ms = exchange_ms(4), exchange_ms(_LARGE_BYTES)
    return _LARGE_BYTES / max(large_ms - latency_ms, large_ms / 10), latency_ms


def _two_gloo_ranks() -> list[Any]:
    """Both in this process, on loopback. Each waits for the other as it is made."""
    store = dist.HashStore()
    gloo: Any = dist.ProcessGroupGloo

    def join(rank: int) -> Any:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, rank, 2, options)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(join, range(2)))
