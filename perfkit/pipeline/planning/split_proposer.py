"""The pipeline's simulator, corrected by each trial's stage times."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import least_squares

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Trial
from perfkit.pipeline.planning.schedules import Variant

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

Split = tuple[str, ...]
# How far each kind of figure is usually off, as the deviation of its logarithm.
_STAGE, _ALL, _RANK, _STRETCH = 0.03, 4.0, 0.15, 0.1
_MOST_SPLITS = 5  # That leaves trials for the variants.
# The first candidates may be predicted this much slower than the best so far. Later ones must promise a gain.
_REACH = (float("inf"), 1.15, 1.15)


class SplitProposer:
    """Suggests other cuts, and then other counts of micro-batches and schedules for the fastest cuts."""

    def __init__(
        self,
        variants: Mapping[Variant, PipelineCosts],
        plan_of: Callable[[Split], PlacementPlan],
        margin: Callable[[], float],
    ) -> None:
        """The first variant is the present one. `margin` gives the share of memory that a trial may need."""
        self._variants, self._plan_of, self._margin = variants, plan_of, margin
        self._first, self._costs = next(iter(variants.items()))
        self._factors = np.ones_like(self._costs.forward_ms)  # rank x stretch
        self._scale = 1.0  # for what lies outside the stages

    def learn(self, trials: Sequence[Trial]) -> None:
        if timed := [trial for trial in trials if trial.stage_ms and _variant(trial.plan) == self._first]:
            self._factors = _fit_factors(self._costs, timed)
            self._scale = statistics.median(
                trial.ms / self._costs.predict(_split(trial.plan), self._factors).ms for trial in timed
            )

    def predicted(self, plan: PlacementPlan) -> PlacementPlan:
        prediction = self._variants.get(_variant(plan), self._costs).predict(_split(plan), self._factors)
        peaks = [int(nbytes) for nbytes in prediction.peak_bytes]
        return plan.model_copy(
            update={"predicted_ms": float(prediction.ms * self._scale), "predicted_peak_bytes": peaks}
        )

    def propose(self, trials: Sequence[Trial]) -> PlacementPlan | None:
        if all(_variant(trial.plan) == self._first for trial in trials) and (
            split := self._next_split(trials)
        ):
            return self._plan_of(split).model_copy(update=self._first._asdict())
        return self._next_variant(trials)

    def _next_split(self, trials: Sequence[Trial]) -> Split | None:
        tried = {_split(trial.plan) for trial in trials}
        ranked = self._costs.best_splits(len(tried) + 1, self._factors, self._margin())
        split = next((split for split in ranked if tuple(split) not in tried), None)
        if split is None or len(tried) > _MOST_SPLITS:
            return None
        reach = _REACH[len(tried) - 1] if len(tried) <= len(_REACH) else 1.0
        best_ms = min(self._costs.predict(done, self._factors).ms for done in tried)
        return split if self._costs.predict(split, self._factors).ms < reach * best_ms else None

    def _next_variant(self, trials: Sequence[Trial]) -> PlacementPlan | None:
        """A variant's gain is mostly its shorter waits, which only a trial can set against its overhead."""
        best, tried = min(trials, key=lambda trial: trial.ms).plan, {_variant(t.plan) for t in trials}
        scores = {
            variant: costs.score(_split(best), self._factors, self._margin())
            for variant, costs in self._variants.items()
        }
        limit = scores.get(_variant(best), scores[self._first])[1]
        untried = [
            v for v, (overflow, ms) in scores.items() if v not in tried and not overflow and ms < limit
        ]
        variant = min(untried, key=scores.__getitem__, default=None)
        return None if variant is None else best.model_copy(update=variant._asdict())


def _variant(plan: PlacementPlan) -> Variant:
    return Variant(plan.microbatches or 1, plan.schedule or "")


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
