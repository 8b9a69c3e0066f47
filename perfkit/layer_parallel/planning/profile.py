"""Kernels' times from a profile of other hardware. What it lacks is estimated from what it has."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from perfkit.formats.kernel import WINDOWED, Kernel
from perfkit.layer_parallel.planning.deeppool import A100, Roofline, read_profile
from perfkit.layer_parallel.planning.hardware import Shard, Time
from perfkit.layer_parallel.planning.layers import TracedOp
from perfkit.layer_parallel.planning.time_cache import TimeCache

DEEPPOOL_BANDWIDTH, DEEPPOOL_LATENCY_MS = 266_000_000.0, 0.04
# Of the memory bandwidth that ReLU reaches, what pools and convolutions reach at best in DeepPool's VGG16.
_WINDOWED_SHARE = 0.6


@dataclass(frozen=True)
class _Rows:
    """Profiled kernels to scale from."""

    ms: np.ndarray
    work: np.ndarray  # row × (flops, traffic)


class Profile:
    """A `Timer` that looks kernels up in a profile, and scales or estimates those that it lacks."""

    def __init__(self, times: Mapping[Kernel, float], passed_over: Sequence[str] = ()) -> None:
        self._times, self.passed_over = times, passed_over  # kinds of row that match no kernel
        families: dict[Kernel | str, list[Kernel]] = defaultdict(list)
        for kernel in times:
            families[kernel.op].append(kernel)
            families[_at_any_batch(kernel)].append(kernel)
        self._rows = {
            family: _Rows(
                np.array([times[k] for k in own]), np.array([(k.flops, k.traffic) for k in own], float)
            )
            for family, own in families.items()
        }
        flops_rate = max(kernel.flops / ms for kernel, ms in times.items())
        traffic_rate = max(
            kernel.traffic / ms / (_WINDOWED_SHARE if kernel.op in WINDOWED else 1)
            for kernel, ms in times.items()
        )
        self._roofline = Roofline(
            min(A100.launch_ms, *times.values()), flops_rate or A100.flops_rate, traffic_rate
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        """Reads a DeepPool `.prof` file through the cache, where its hash stands for the hardware."""
        found = read_profile(path)
        cache = TimeCache(f"DeepPool profile {found.digest}", "unknown")
        if cache.read() != found.times:
            cache.add(found.times)
        return cls(cache.read(), found.passed_over)

    def times(self, shards: Sequence[Shard]) -> dict[Shard, Time]:
        return {shard: self._time(_as_profiled(shard.kernel), _as_profiled(shard.whole)) for shard in shards}

    def traced_time(self, op: TracedOp, share: float) -> Time:
        return Time(float(self._roofline.ms(op.flops * share, op.traffic * share)), "estimated")

    def _time(self, kernel: Kernel, whole: Kernel) -> Time:
        if kernel in self._times:
            return Time(self._times[kernel])
        same_layer = self._rows.get(_at_any_batch(whole))
        rows = same_layer or self._rows.get(kernel.op)
        if rows is None:
            return Time(float(self._roofline.ms(kernel.flops, kernel.traffic)), "estimated")
        # No shard is quicker than the quickest kernel of its kind.
        roofline = replace(self._roofline, launch_ms=self._rows[kernel.op].ms.min())
        ratios = roofline.ms(kernel.flops, kernel.traffic) / roofline.ms(*rows.work.T)
        nearest = np.abs(np.log1p(rows.work) - [math.log1p(kernel.flops), math.log1p(kernel.traffic)])
        row = nearest.sum(axis=1).argmin()
        ms = max(rows.ms[row] * ratios[row], roofline.launch_ms)
        return Time(float(ms), "scaled" if same_layer else "estimated")


def _as_profiled(kernel: Kernel) -> Kernel:
    """Returns the kernel without the details that a profile does not record."""
    op = kernel.op.removesuffix("_")
    return replace(
        kernel, op=op, bias=False, input_gradient=True, weight_gradient=True, batch_statistics=True
    )


def _at_any_batch(kernel: Kernel) -> Kernel:
    return replace(kernel, shape=kernel.shape[1:], dtype="float32")
