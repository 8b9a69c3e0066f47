"""What `perfkit parallelize` is asked, checked before any slow work begins."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from perfkit.errors import PerfkitError
from perfkit.formats.parallel_plan import MAX_DEVICES
from perfkit.layer_parallel.planning.profile import DEEPPOOL_BANDWIDTH, DEEPPOOL_LATENCY_MS, Profile

_MAX_BATCH_SIZE = 2**20
# In bytes a millisecond, and milliseconds. A bare number is in DeepPool's unit.
_RATES = {"": 1e3, "mb/s": 1e3, "gb/s": 1e6, "tb/s": 1e9, "mib/s": 2**20 / 1e3, "gib/s": 2**30 / 1e3}
_RATES |= {"mbit/s": 125.0, "mbps": 125.0, "gbit/s": 125e3, "gbps": 125e3}
_TIMES = {"": 1e-3, "ns": 1e-6, "us": 1e-3, "\N{GREEK SMALL LETTER MU}s": 1e-3, "ms": 1.0, "s": 1e3}


@dataclass(frozen=True)
class ParallelizeRequest:
    """The arguments of `perfkit parallelize`, in bytes a millisecond and milliseconds."""

    model: str
    devices: int
    batch_size: int | None
    profile_path: Path | None
    profile: Profile | None
    bandwidth: float | None  # None: to be measured
    latency_ms: float | None
    amplification_limit: float | None

    @classmethod
    def checked(
        cls,
        model: str,
        devices: int,
        batch_size: int | None,
        profile: Path | None,
        bandwidth: str | None,
        latency: str | None,
        limit: float | None,
    ) -> ParallelizeRequest:
        if not 1 <= devices <= MAX_DEVICES:
            raise PerfkitError(f"--devices is {devices}. Give 1 to {MAX_DEVICES}.")
        if batch_size is not None and not 1 <= batch_size <= _MAX_BATCH_SIZE:
            raise PerfkitError(f"--batch-size is {batch_size}. Give 1 to {_MAX_BATCH_SIZE}.")
        if limit is not None and not 1 <= limit < math.inf:
            raise PerfkitError(f"--amplification-limit is {limit:g}. Give 1 or more, such as 2.")
        rate, delay = (DEEPPOOL_BANDWIDTH, DEEPPOOL_LATENCY_MS) if profile else (None, None)
        if bandwidth is not None:
            rate = _quantity(re.sub(r"(?<=[MGT])b/s", "bit/s", bandwidth), _RATES)  # Gb/s is not GB/s.
            if rate is None or rate < 1:
                raise PerfkitError(
                    f"--bandwidth is {bandwidth!r}. Give a rate of 1MB/s or more, such as 266GB/s or "
                    "100Gbit/s, or a number of bytes per µs."
                )
        if latency is not None and (delay := _quantity(latency, _TIMES)) is None:
            raise PerfkitError(
                f"--latency is {latency!r}. Give a time such as 40us or 0.5ms, or a number of µs."
            )
        loaded = Profile.load(profile) if profile else None
        return cls(model.strip(), devices, batch_size, profile, loaded, rate, delay, limit)


def _quantity(text: str, units: Mapping[str, float]) -> float | None:
    match = re.fullmatch(
        r"((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[-+]?\d{1,2})?)\s*(\S*)", text.strip().casefold()
    )
    return float(match[1]) * units[match[2]] if match and match[2] in units else None
