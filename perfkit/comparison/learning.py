"""Whether a run learned what the baseline did, judged by its training loss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from perfkit.report.runs import Estimate, RunRecord, ratio
from perfkit.report.statistics import last_value_interval

_CLOSE = 0.02  # Rounding alone moves a loss about this far.
_MOST_NOISE = 0.25  # However noisy the loss, a larger gap is reported.
_FINAL_SHARE = 0.25  # of the run's steps

Outcome = Literal["identical", "same", "within noise", "lower", "higher", "diverged", "unknown"]


@dataclass(frozen=True)
class Learning:
    """How a run's final loss compares with the baseline's."""

    outcome: Outcome
    ratio: float | None = None

    @property
    def is_worse(self) -> bool:
        return self.outcome in ("higher", "diverged")

    def __str__(self) -> str:
        differs = self.ratio is not None and self.outcome not in ("identical", "same")
        return f"{self.outcome}\n{self.ratio:.2f}×" if differs else self.outcome


def learning_of(run: RunRecord, baseline: RunRecord, key: str | None) -> Learning:
    if key is None or key not in run.metrics:
        return Learning("unknown")
    if not math.isfinite(run.metrics[key]):
        return Learning("diverged")
    if not math.isfinite(baseline.metrics.get(key, math.nan)):
        return Learning("unknown")
    if (run.metrics[key], run.recent.get(key)) == (baseline.metrics[key], baseline.recent.get(key)):
        return Learning("identical", 1.0)
    (ours, our_error), (theirs, their_error) = _final_loss(run, key), _final_loss(baseline, key)
    gap, found = abs(ours - theirs), ratio(Estimate(ours), Estimate(theirs))
    outcome: Outcome = "higher" if ours > theirs else "lower"
    if gap <= _CLOSE * abs(theirs):
        outcome = "same"
    elif gap <= min(math.hypot(our_error, their_error), _MOST_NOISE * abs(theirs)):
        outcome = "within noise"
    return Learning(outcome, found.value if found else None)


def _final_loss(run: RunRecord, key: str) -> tuple[float, float]:
    """The mean of the last points and half its 95% interval, since one batch's loss says little."""
    points = [point for point in run.recent.get(key, ()) if math.isfinite(point[1])]
    values = [value for step, value in points if step >= (1 - _FINAL_SHARE) * points[-1][0]]
    if not values:
        return run.metrics[key], 0.0
    interval = last_value_interval(values, 0.0)
    return fmean(values), interval[1] / math.sqrt(len(values)) if interval else 0.0
