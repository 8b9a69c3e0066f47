"""Simulated annealing on single genes, and SciPy's dual annealing."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from perfkit.placement.planning.search import Optimizer, Search, Space
from perfkit.placement.planning.variation import with_one_gene_redrawn

_DECAY = "exponential_multiplicative_decay"


def _as_decay(schedule: Any) -> Any:
    if isinstance(schedule, int | float):
        return _DECAY, schedule, 1.0
    if not isinstance(schedule, list | tuple) or len(schedule) != 3:
        raise ValueError(f'a schedule is a constant temperature, or ["{_DECAY}", first temperature, factor]')
    return schedule


TemperatureSchedule = Annotated[
    tuple[Literal["exponential_multiplicative_decay"], NonNegativeFloat, Annotated[float, Field(gt=0, le=1)]],
    BeforeValidator(_as_decay),
]


class SimulatedAnnealing(Optimizer):
    """Changes one gene at a time, and accepts a worse placement less often as the temperature falls."""

    steps: NonNegativeInt = 500
    temp_schedule: TemperatureSchedule = ("exponential_multiplicative_decay", 40.0, 0.95)

    def planned_steps(self, space: Space) -> int:
        return self.steps

    def run(self, search: Search) -> None:
        _, first, factor = self.temp_schedule
        current = search.space.random(1, search.rng)[0]
        score = search.score_one(current, "no step")
        for step in range(self.steps):
            candidate = with_one_gene_redrawn(current, search.space, search.rng)
            new_score = search.score_one(candidate)
            if new_score < score or search.rng.random() < chance(new_score - score, first * factor**step):
                current, score = candidate, new_score


def chance(increase: float, temperature: float) -> float:
    """Returns the probability of accepting a worse placement: expit(-increase / temperature)."""
    return 0.5 - 0.5 * math.tanh(increase / temperature / 2) if temperature > 0 else 0.0


class _Spent(Exception):
    """Stops SciPy when the steps are used up. It would otherwise finish its round."""


class DualAnnealing(Optimizer):
    """SciPy's dual annealing, on real numbers that are rounded to devices."""

    steps: PositiveInt = 500

    def planned_steps(self, space: Space) -> int:
        return self.steps

    def run(self, search: Search) -> None:
        from scipy.optimize import dual_annealing  # slow to import

        allowed = search.space.allowed

        def score(position: np.ndarray) -> float:
            if search.step >= self.steps:
                raise _Spent
            return search.score_one(allowed[np.minimum(position.astype(int), len(allowed) - 1)])

        bounds = [(0, len(allowed))] * search.space.genes
        try:
            dual_annealing(
                score, bounds, maxiter=self.steps, maxfun=self.steps, no_local_search=True, seed=search.rng
            )
        except _Spent:
            return
