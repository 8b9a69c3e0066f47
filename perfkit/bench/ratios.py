"""Compares a variant's time and memory with those of the plain layer, the control."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perfkit.formats.bench_results import FIGURES, PARTS, Case
from perfkit.formats.sizes import MIB

# A sweep makes dozens of comparisons, and at 95% a few of them would be false alarms.
CONFIDENCE = 0.99

_TRIMMED = 0.2  # from each end, for the rounds that something else disturbed

LEAST_PAIRS = 3


class Ratio(NamedTuple):
    """A variant's figure divided by the control's, with its confidence interval if there is one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def differs(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


def paired_ratio(values: Sequence[float], controls: Sequence[float]) -> Ratio | None:
    """Returns the trimmed geometric mean of the rounds' ratios, with Tukey and McLaughlin's interval."""
    from scipy.special import stdtrit

    pairs = [(value, control) for value, control in zip(values, controls, strict=False) if value and control]
    if not pairs:
        return None
    logs = np.sort(np.log([value / control for value, control in pairs]))
    count = len(logs)
    cut = int(_TRIMMED * count)
    kept = logs[cut : count - cut]
    middle = float(kept.mean())
    if count < LEAST_PAIRS:
        return Ratio(float(np.exp(middle)))
    squares = np.clip(logs, kept[0], kept[-1]).var() * count
    half = stdtrit(len(kept) - 1, (1 + CONFIDENCE) / 2) * np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return Ratio(*np.exp([middle, middle - half, middle + half]).tolist())


@dataclass(frozen=True)
class CaseRatios:
    """One case of a sweep, with its time and memory as ratios to the control."""

    case: Case
    time: Ratio | None = None
    memory: Ratio | None = None

    @classmethod
    def over(cls, case: Case, control: Case | None) -> CaseRatios:
        if not (case.result and control and control.result):
            return cls(case)
        return cls(
            case,
            paired_ratio(case.result.wall.runs_ms, control.result.wall.runs_ms),
            paired_ratio(case.result.peaks_bytes, control.result.peaks_bytes),
        )

    def figures(self) -> dict[str, float]:
        """Returns the figures that are known, by their column names."""
        found: dict[str, Any] = {}
        for what, ratio in (("time", self.time), ("memory", self.memory)):
            found |= zip((f"{what}_ratio{end}" for end in ("", "_low", "_high")), ratio or (), strict=False)
        if result := self.case.result:
            for part in PARTS:
                found |= {f"{part}_{name}": getattr(getattr(result, part), name, None) for name in FIGURES}
            if result.peak_bytes is not None and result.activation_bytes is not None:
                found |= {
                    "peak_mib": result.peak_bytes / MIB,
                    "activation_mib": result.activation_bytes / MIB,
                }
            found |= {"runs": result.runs, "repeats": result.repeats}
        return {name: figure for name, figure in found.items() if figure is not None}
