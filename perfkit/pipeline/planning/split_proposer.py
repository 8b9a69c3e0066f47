"""The pipeline's simulator, corrected by each trial's stage times."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import least_squares

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Trial

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

Split = tuple[str, ...]
# How far each kind of figure is usually off, as the deviation of its logarithm.
_STAGE, _ALL, _RANK, _STRETCH = 0.03, 4.0, 0.15, 0.1
# The first candidates may be predicted this much slower than the best so far. Later ones must promise a gain.
_REACH = (float("inf"), 1.15, 1.15)


class SplitProposer:
    def __init__(
        self, costs: PipelineCosts, plan_of: Callable[[Split], PlacementPlan], margin: Callable[[], float]
    ) -> None:
        """`margin` gives the share of each rank's memory that a candidate may need."""
        self._costs, self._plan_of, self._margin = costs, plan_of, margin
        self._factors = np.ones_like(costs.forward_ms)  # rank x stretch
        self._scale = 1.0  # for what lies outside the stages

    def learn(self, trials: Sequence[Trial]) -> None:
        if timed := [trial for trial in trials if trial.stage_ms]:
            self._factors = _fit_factors(self._costs, timed)
            self._scale = statistics.median(
                trial.ms / self._costs.predict(_split(trial.plan), self._factors).ms for trial in timed
            )

    def predicted(self, plan: PlacementPlan) -> PlacementPlan:
        prediction = self._costs.predict(_split(plan), self._factors)
        peaks = [int(nbytes) for nbytes in prediction.peak_bytes]
        return plan.model_copy(
            update={"predicted_ms": float(prediction.ms * self._scale), "predicted_peak_bytes": peaks}
        )

    def propose(self, trials: Sequence[Trial]) -> PlacementPlan | None:
        tried = {_split(trial.plan) for trial in trials}
        ranked = self._costs.best_splits(len(tried) + 1, self._factors, self._margin())
        split = next((split for split in ranked if tuple(split) not in tried), None)
        if split is None:
            return None
        reach = _REACH[len(tried) - 1] if len(tried) <= len(_REACH) else 1.0
        best_ms = min(self._costs.predict(done, self._factors).ms for done in tried)
        return (
            self._plan_of(split) if self._costs.predict(split, self._factors).ms < reach * best_ms else None
        )


def _split(plan: PlacementPlan) -> Split:
    return tuple(plan.split or ())


def _fit_factors(costs: PipelineCosts, trials: Sequence[Trial]) -> np.ndarray:
    """A stage may be slow for its rank or for its layers. Trials with other cuts tell the two apart."""
    compute = costs.forward_ms + costs.backward_ms
    ranks, stretches = compute.shape
    parts, homes, measured = [], [], []
    for trial in trials:
        expected = costs.predict(_split(trial.plan)).stage_ms
        for stage, inside in enumerate(costs.stretches(_split(trial.plan))):
            row = np.zeros(stretches)
            row[inside] = compute[stage % ranks, inside]
            if row.any() and trial.stage_ms[stage] > 0:
                parts.append(row * expected[stage] / row.sum())
                homes.append(stage % ranks)
                measured.append(trial.stage_ms[stage])
    if not parts:
        return np.ones_like(compute)
    deviations, table = np.array([_ALL, *[_RANK] * ranks, *[_STRETCH] * stretches]), np.array(parts)

    def factors(logs: np.ndarray) -> np.ndarray:
        return np.exp(logs[0] + logs[1 : 1 + ranks, None] + logs[1 + ranks :])

    def misfit(logs: np.ndarray) -> np.ndarray:
        predicted = (table * factors(logs)[homes]).sum(axis=1)
        return np.concatenate([np.log(predicted / measured) / _STAGE, logs / deviations])

    # The loss is gentle on outliers, such as the one rank that another job has slowed.
    return factors(least_squares(misfit, np.zeros(len(deviations)), loss="soft_l1", max_nfev=50).x)
