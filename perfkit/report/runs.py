"""A run's figures, each with its interval, and their ratios to another run's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

from perfkit.report.statistics import last_value_interval, median_interval

if TYPE_CHECKING:
    from perfkit.formats.plans import Plan

PARTS = {f"{part}_ms": part for part in ("data", "transfer", "forward", "backward", "optimizer", "other")}
THROUGHPUT = {"samples_per_s": "samples/s", "tokens_per_s": "tokens/s", "tflops": "TFLOP/s", "mfu": "MFU"}
MEMORY = {"peak_mib": "peak MiB", "activation_mib": "activations MiB"}
# The metric of each batch that a summary figure sums up.
SERIES = (
    {key: f"time/{key}" for key in ("step_ms", *PARTS)}
    | {key: f"throughput/{key}" for key in THROUGHPUT}
    | {key: f"memory/{key}" for key in MEMORY}
)
LOSS_KEYS = ("train_loss", "train/loss", "loss", "train_loss_step", "train/loss_step", "loss_step")
_WARM_UP_STEPS = 5
_OWN_PEAK = re.compile(r"(summary|memory)/(?:(rank\d+)|(\w+:\d+))/peak_mib")


@dataclass(frozen=True)
class Estimate:
    """A figure, with its 95% interval if that is known."""

    value: float
    interval: tuple[float, float] | None = None

    def times(self, factor: float) -> Estimate:
        ends = self.interval and (self.interval[0] * factor, self.interval[1] * factor)
        return Estimate(self.value * factor, ends)


@dataclass(frozen=True)
class RunRecord:
    """What a store holds of a run. Each metric has its last value."""

    run_id: str
    name: str
    status: str
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    # The last few steps and values of some metrics, in order.
    recent: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    # By kind, such as "checkpoint". Text says why that plan, or with the kind "" every plan, is unknown.
    plans: Mapping[str, Plan | str] = field(default_factory=dict)

    @property
    def has_summary(self) -> bool:
        return "summary/step_ms" in self.metrics

    @property
    def has_steps(self) -> bool:
        """Whether it trained at all, unlike a sweep's parent."""
        logged = any(
            key in self.metrics for key in (SERIES["step_ms"], "summary/step_ms", "epoch", *LOSS_KEYS)
        )
        return logged or any(len(points) > 1 for points in self.recent.values())

    @property
    def device_peaks(self) -> list[float]:
        """The peak MiB of each rank or device, where it ran on several. `peak_mib` is only the highest."""
        group = "summary" if self.has_summary else "memory"
        found = [(it, mib) for key, mib in self.metrics.items() if (it := _OWN_PEAK.fullmatch(key))]
        ranks, devices = ([mib for it, mib in found if it[1] == group and it[kind]] for kind in (2, 3))
        return next((peaks for peaks in (ranks, devices) if len(peaks) > 1), [])

    @property
    def total_peak(self) -> Estimate | None:
        """The peak MiB of all its devices together. None if only one of several is known."""
        if peaks := self.device_peaks:
            return Estimate(sum(peaks)) if math.isfinite(sum(peaks)) else None
        return self.figure("peak_mib") if self.params.get("world_size", "1") == "1" else None

    @property
    def timed_steps(self) -> int | None:
        """How many steps after the warm-up the step time rests on, where that is known."""
        if not self.has_summary:
            return sum(step >= _WARM_UP_STEPS for step, _ in self.recent.get(SERIES["step_ms"], ()))
        count = self.metrics.get("summary/steady_batches", math.nan)
        return int(count) if math.isfinite(count) else None

    def figure(self, key: str) -> Estimate | None:
        """A summary figure. A run that has no summary yet is summed up by its last steps."""
        if found := self.last(f"summary/{key}"):
            return found if math.isfinite(found.value) else None
        points = () if self.has_summary else self.recent.get(SERIES[key], ())
        points = [point for point in points if math.isfinite(point[1])]
        values = [value for step, value in points if step >= _WARM_UP_STEPS] or [value for _, value in points]
        if not values:
            return None
        return Estimate(max(values)) if key in MEMORY else Estimate(median(values), median_interval(values))

    def mean_parts(self) -> dict[str, float]:
        """The mean milliseconds of each part of the step, which add up to its mean, if they were logged."""
        keys = {name: f"summary/{name}_mean_ms" for name in (*PARTS.values(), "waiting")}
        return {name: self.metrics[key] for name, key in keys.items() if key in self.metrics}

    def last(self, key: str) -> Estimate | None:
        """A metric's last value, within the interval logged beside it or else its recent noise."""
        if key not in self.metrics:
            return None
        value, low, high = self.metrics[key], self.metrics.get(f"{key}_low"), self.metrics.get(f"{key}_high")
        if low is not None and high is not None and low <= value <= high:
            return Estimate(value, (low, high))
        return Estimate(value, last_value_interval([point[1] for point in self.recent.get(key, ())], value))

    @property
    def batch(self) -> tuple[str, str] | None:
        """The size of a batch and the number of ranks, as logged."""
        size = self.params.get("batch_size")
        return None if size is None else (size, self.params.get("world_size", "1"))

    @property
    def samples_per_step(self) -> float | None:
        """The samples in one step, on all ranks together."""
        rate, step = self.figure("samples_per_s"), self.figure("step_ms")
        if rate and step and rate.value > 0 and step.value > 0:
            return rate.value * step.value / 1000
        # Whether several ranks share one batch or each has its own, the parameters do not say.
        if self.batch and self.batch[1] == "1" and self.batch[0].isdecimal():
            return int(self.batch[0]) or None
        return None

    def per_sample(self, key: str) -> Estimate | None:
        found, samples = self.figure(key), self.samples_per_step
        return found.times(1 / samples) if found and samples else None


def batches_differ(run: RunRecord, other: RunRecord) -> bool:
    ours, theirs = run.samples_per_step, other.samples_per_step
    if run.batch and other.batch:
        only_ranks_differ = run.batch != other.batch and run.batch[0] == other.batch[0]
        if not (only_ranks_differ and ours and theirs):  # A pipeline's ranks share one batch.
            return run.batch != other.batch
    return bool(ours and theirs and not math.isclose(ours, theirs, rel_tol=0.02))


def ratio(ours: Estimate | None, theirs: Estimate | None) -> Estimate | None:
    """Returns the ratio of two figures, or None where it would mislead.

    Their errors are independent, so on a log scale they add in quadrature.
    """
    if not (ours and theirs and 0 <= ours.value < math.inf and 0 < theirs.value < math.inf):
        return None
    value = ours.value / theirs.value
    if not (ours.interval and theirs.interval and ours.interval[0] > 0 and theirs.interval[0] > 0):
        return Estimate(value)
    (our_low, our_high), (their_low, their_high) = ours.interval, theirs.interval
    down = math.hypot(math.log(ours.value / our_low), math.log(their_high / theirs.value))
    up = math.hypot(math.log(our_high / ours.value), math.log(theirs.value / their_low))
    return Estimate(value, (value * math.exp(-down), value * math.exp(min(up, 700))))


def loss_key(metrics_of_runs: Iterable[Mapping[str, float]]) -> str | None:
    """The training loss of the first run that has a loss."""
    for metrics in metrics_of_runs:
        others = sorted(
            (key for key in metrics if "loss" in key.lower()), key=lambda k: ("train" not in k, k)
        )
        if found := [key for key in LOSS_KEYS if key in metrics] or others:
            return found[0]
    return None


def frontier(costs: Sequence[tuple[float, float] | None]) -> list[bool | None]:
    """For each pair of costs, whether no other pair is lower in one and as low in the other."""
    known = [cost for cost in costs if cost]
    return [
        cost and not any(other != cost and other[0] <= cost[0] and other[1] <= cost[1] for other in known)
        for cost in costs
    ]


def number(figure: Estimate | float | None) -> str:
    if figure is None:
        return "-"
    value = figure.value if isinstance(figure, Estimate) else figure
    if 0 < abs(value) < 0.1:
        return f"{value:.3g}"
    return f"{value:.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"


def ratio_text(found: Estimate, separator: str = " ") -> str:
    ends = "{}({:.2f}–{:.2f})".format(separator, *found.interval) if found.interval else ""
    return f"{found.value:.2f}×{ends}"


def summary_line(metrics: Mapping[str, float]) -> str:
    """One run's `summary/*` metrics, in a sentence."""
    run = RunRecord("", "", "", {}, metrics)
    means = run.mean_parts()
    parts = ", ".join(f"{name} {number(ms)}" for name, ms in means.items())
    line = f"median {number(run.figure('step_ms'))} ms a step, mean {number(sum(means.values()))} ({parts})"
    for key, template in (
        ("samples_per_s", "; {} samples/s"),
        ("peak_mib", "; peak {} MiB"),
        ("activation_mib", ", activations {} MiB"),
    ):
        if figure := run.figure(key):
            line += template.format(number(figure))
    return line
