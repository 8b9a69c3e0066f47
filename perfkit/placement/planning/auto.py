"""perfkit's own optimizer, which relies on good placements being runs of neighbouring layers on one device.

1. It scores many balanced splits, cut where little data crosses.
2. It scores all simple placements: those of up to four runs. With batches in flight, a score can depend
   on one layer's timing, and no random walk would find such a placement.
3. It anneals a population of the splits, with moves that shift, split and reassign runs, draw a
   border across parallel branches, and graft one member's border onto another. Overflow has a
   mild price, since the way to a good placement may lead through ones that do not fit.
4. It tries each layer and each branch of the best on each other device.
"""

from __future__ import annotations

import numpy as np
from pydantic import PositiveInt

from perfkit.placement.planning.auto_candidates import CandidateGenerator
from perfkit.placement.planning.search import Optimizer, Search, Space
from perfkit.simulator.simulator import Scores

# The budget counts simulated work, never seconds, so that a seed fixes the result.
_JOBS = 1.4e8
_SIMPLE_SHARE, _SIMPLE_SHARE_OF_ONE_BATCH = 0.9, 0.03  # relative to the annealing steps
_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_CHOICE = 2_000, 400_000, 2_000
_MOST_SPLITS, _TOUCH_UP_ROUNDS, _TOUCH_UP_BATCH = 2_000, 3, 64
_ROUNDS, _SMALLEST_POPULATION, _LARGEST_POPULATION = 1_500, 8, 320
_HOT, _COLD = 0.02, 0.001  # as shares of the best time
_MILD, _HARSH = 1.0, 5.0  # what overflowing by a whole device costs, in units of the best time
_ANY_OVERFLOW = 0.02  # what the first byte of it counts as


class Auto(Optimizer):
    """The default optimizer: enumerates simple placements, then anneals runs of layers."""

    steps: PositiveInt | None = None  # by default, a few seconds' worth

    def planned_steps(self, space: Space) -> int:
        simple, walk = self._budgets(space)
        return self.steps or CandidateGenerator(space).count_simple_placements(simple) + walk

    def _budgets(self, space: Space) -> tuple[int, int]:
        """Returns how many steps go to simple placements, and how many to annealing."""
        share = _SIMPLE_SHARE if space.batches > 1 else _SIMPLE_SHARE_OF_ONE_BATCH
        if self.steps:
            return int(self.steps * share / (1 + share)), self.steps
        affordable = min(max(_JOBS / space.jobs_per_placement, _FEWEST_STEPS), _MOST_STEPS)
        walk = int(min(affordable, _STEPS_PER_CHOICE * space.genes * (len(space.allowed) - 1) + 1))
        return int(walk * share), walk

    def run(self, search: Search) -> None:
        space, generator = search.space, CandidateGenerator(search.space)
        (simple, walk), steps = self._budgets(space), self.planned_steps(space)
        splits = [generator.balanced_split(search.rng) for _ in range(min(walk // 10, _MOST_SPLITS))]
        rows = np.array([*space.trivial(), *splits], dtype=np.int32)[
            : steps - generator.count_simple_placements(simple)
        ]
        scores = search.score_in_parts(rows)
        for batch in generator.simple_placements(simple):
            search.score_in_parts(batch, cutoffs_ms=np.zeros(len(batch)))
        touch_ups = min(steps // 30, _TOUCH_UP_ROUNDS * 2 * space.genes * len(space.allowed))
        if search.step < steps - touch_ups:
            best = search.best.genes[None]
            scores = Scores(*map(np.concatenate, zip(scores, search.score_in_parts(best), strict=True)))
            _anneal(np.concatenate([rows, best]), scores, steps - touch_ups, generator, search)
        while search.step < steps:
            numbers = np.arange(search.step, min(search.step + _TOUCH_UP_BATCH, steps))
            search.score_in_parts(
                generator.touch_ups(search.best.genes, numbers), cutoffs_ms=np.zeros(len(numbers))
            )


def _anneal(
    rows: np.ndarray, scores: Scores, last_step: int, generator: CandidateGenerator, search: Search
) -> None:
    space, first_step = search.space, search.step
    scale = float(scores.ms[scores.total.argmin()]) or 1.0
    room = max(float(np.minimum(space.capacity[space.allowed], space.gene_bytes.sum()).min()), 1.0)

    def energy(scores: Scores, progress: float) -> np.ndarray:
        excess = scores.overflow_bytes / room + _ANY_OVERFLOW * (scores.overflow_bytes > 0)
        return scores.ms / scale + _MILD * (_HARSH / _MILD) ** progress * excess

    size = int(np.clip((last_step - first_step) // _ROUNDS, _SMALLEST_POPULATION, _LARGEST_POPULATION))
    distinct = np.unique(energy(scores, 0.5), return_index=True)[1]
    # Mostly the best starts, and some from far down the list, which lie in other regions.
    ranks = np.arange(size) + (np.linspace(0, 1, size) ** 3 * max(len(distinct) // 2 - size, 0)).astype(int)
    picked = distinct[ranks % len(distinct)]
    rows, scores = rows[picked], Scores(scores.ms[picked], scores.overflow_bytes[picked])
    while search.step < last_step:
        progress = (search.step - first_step) / (last_step - first_step)
        count = min(size, last_step - search.step)
        candidates = generator.moved(rows[:count], search.rng)
        allowance = _HOT * (_COLD / _HOT) ** progress * search.rng.exponential(size=count)
        limits = energy(scores, progress)[:count] + allowance
        found = search.score_in_parts(candidates, cutoffs_ms=limits * scale)
        taken = np.flatnonzero(energy(found, progress) < limits)
        for ours, theirs in zip((rows, *scores), (candidates, *found), strict=True):
            ours[taken] = theirs[taken]
