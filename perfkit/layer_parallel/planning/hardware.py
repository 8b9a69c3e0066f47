"""What the planner knows of the hardware: kernels' times, and the links between devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.layers import TracedOp


class Shard(NamedTuple):
    """The kernel that one device runs, and the unsplit kernel that it is a part of."""

    kernel: Kernel
    whole: Kernel


class Time(NamedTuple):
    """A kernel's forward and backward time, and where that figure comes from."""

    ms: float
    origin: Literal["measured", "scaled", "estimated"] = "measured"


class Timer(Protocol):
    """A source of kernels' times: the hardware at hand, or a profile of other hardware."""

    def times(self, shards: Sequence[Shard]) -> dict[Shard, Time]: ...

    def traced_time(self, op: TracedOp, share: float) -> Time: ...


_BUCKET_BYTES = 25 * 2**20  # DDP's


@dataclass(frozen=True)
class Machine:
    """Equal devices, each of which can send and receive at once. Rates are bytes a millisecond."""

    devices: int
    bandwidth: float
    latency_ms: float
    reduce_bandwidth: float | None = None  # of gradients, where it differs
    update_bandwidth: float | None = None  # the optimizer's; None leaves its step out
    kernel_overhead_ms: float = 0.0
    step_overhead_ms: float = 0.0
    noise_margin: float = 0.0  # the share added to the compute of any split but data parallelism

    def exchange_ms(self, nbytes: float) -> float:
        return self.latency_ms + nbytes / self.bandwidth

    def gradient_sync_ms(self, nbytes: float, devices: int) -> float:
        """A ring all-reduce. Layers share a bucket, and so its latency."""
        if devices == 1:
            return 0.0
        sent = 2 * (devices - 1) / devices * nbytes
        return sent / (self.reduce_bandwidth or self.bandwidth) + self.latency_ms * nbytes / _BUCKET_BYTES

    def update_ms(self, nbytes: float) -> float:
        return nbytes / self.update_bandwidth if self.update_bandwidth else 0.0
