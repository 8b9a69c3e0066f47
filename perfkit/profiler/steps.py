"""One measured batch, and the metrics that describe it."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfkit.measure.step_clock import BACKWARD, FORWARD, PARTS

WARM_UP_BATCHES = 5
# Beyond this many ranks, a line for each would swamp the store. The summary still has them all.
MAX_RANKS_CHARTED = 16
_PART_KEYS = [f"time/{part}_ms" for part in PARTS]


@dataclass(slots=True)
class MeasuredBatch:
    """The times, sizes and memory of one training batch."""

    index: int  # Counted over the whole run.
    steady: bool  # Neither warm-up nor planning.
    trained: bool = False  # It reached `on_train_batch_end`.
    timestamp_ms: int = 0
    parts: list[float] = field(default_factory=list)  # Milliseconds, in the order of PARTS.
    stages_ms: float | None = None  # In a pipeline, how long this rank's stages computed.
    samples: int | None = None
    tokens: int | None = None
    flops: float | None = None
    peak_tflops: float | None = None  # Of all the devices that `flops` ran on.
    metered: bool = False  # The memory meter or the module profiler ran, and slowed it.
    memory: dict[str, float] = field(default_factory=dict)  # By metric key.
    rank_parts: dict[int, list[float]] = field(default_factory=dict)

    @property
    def ms(self) -> float:
        return sum(self.parts)

    @property
    def waiting_ms(self) -> float:
        """The part of a pipeline's forward in which this rank waited for the others."""
        if self.stages_ms is None:
            return 0.0
        return min(self.parts[FORWARD], max(0.0, self.parts[FORWARD] + self.parts[BACKWARD] - self.stages_ms))

    def throughput(self) -> dict[str, float]:
        rates: dict[str, float] = {}
        if not (ms := self.ms):
            return rates
        if self.samples is not None:
            rates["throughput/samples_per_s"] = self.samples * 1000 / ms
        if self.tokens is not None:
            rates["throughput/tokens_per_s"] = self.tokens * 1000 / ms
        if self.flops:
            tflops = rates["throughput/tflops"] = self.flops / ms / 1e9
            if self.peak_tflops:
                rates["throughput/mfu"] = tflops / self.peak_tflops
        return rates

    def time_metrics(self) -> dict[str, float]:
        metrics = dict(zip(_PART_KEYS, self.parts, strict=True))
        metrics["time/step_ms"] = self.ms
        metrics |= self.throughput()
        if len(self.rank_parts) <= MAX_RANKS_CHARTED:
            for rank, parts in self.rank_parts.items():
                metrics |= named_parts(parts, f"time/rank{rank}/")
        return metrics


def named_parts(parts: list[float], prefix: str = "") -> dict[str, float]:
    named = {f"{prefix}{name}_ms": ms for name, ms in zip(PARTS, parts, strict=True)}
    return {f"{prefix}step_ms": sum(parts)} | named


def keep_highest(highest: dict[str, float], values: dict[str, float]) -> None:
    for key, value in values.items():
        highest[key] = max(value, highest.get(key, value))
