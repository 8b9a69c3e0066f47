"""The CUDA allocator's own peak counters, which are cheap enough for every step and never synchronise."""

from __future__ import annotations

from collections.abc import Iterable

import torch


class CudaPeaks:
    """Touches only the devices given, so that no context is made on any other."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = [device for device in devices if device.type == "cuda"]
        # As of the last `read`: how often an allocation had to empty the cache first, if that is counted.
        self.retries: int | None = None
        self._earlier_retries = {
            device: torch.cuda.memory_stats_as_nested_dict(device).get("num_alloc_retries", 0)
            for device in self.devices
        }

    def reset(self) -> None:
        if self.devices and torch.cuda.is_initialized():
            for device in self.devices:
                torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> tuple[dict[str, int], dict[str, int]]:
        """The peaks since `reset` of allocated and of reserved bytes, by device."""
        allocated, reserved, retries = {}, {}, 0
        for device in self.devices:
            if stats := torch.cuda.memory_stats_as_nested_dict(device):
                allocated[str(device)] = stats["allocated_bytes"]["all"]["peak"]
                reserved[str(device)] = stats["reserved_bytes"]["all"]["peak"]
                retries += max(0, stats["num_alloc_retries"] - self._earlier_retries[device])
        self.retries = retries if allocated and torch.cuda.get_allocator_backend() == "native" else None
        return allocated, reserved
