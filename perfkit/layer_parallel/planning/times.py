"""Where kernels' times come from: the hardware at hand, or a profile of other hardware."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.layers import TracedOp


class Shard(NamedTuple):
    kernel: Kernel
    whole: Kernel  # what it is a part of


class Time(NamedTuple):
    ms: float
    origin: Literal["measured", "scaled", "estimated"] = "measured"


class Timer(Protocol):
    def times(self, shards: Sequence[Shard]) -> dict[Shard, Time]: ...

    def traced_time(self, op: TracedOp, share: float) -> Time: ...
