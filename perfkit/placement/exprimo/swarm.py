"""Particle swarm optimization, on real numbers that are rounded to devices."""

from __future__ import annotations

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from perfkit.placement.planning.search import Optimizer, Search, Space


class ParticleSwarm(Optimizer):
    """Moves a swarm of placements towards each particle's best and the swarm's best."""

    swarm_size: PositiveInt = 100
    steps: NonNegativeInt = 100
    w: NonNegativeFloat = 0.01  # inertia
    l1: NonNegativeFloat = 0.01  # the pull towards a particle's own best
    l2: NonNegativeFloat = 0.01  # the pull towards the swarm's best

    def planned_steps(self, space: Space) -> int:
        return self.steps

    def run(self, search: Search) -> None:
        rng, allowed = search.rng, search.space.allowed
        shape, span = (self.swarm_size, search.space.genes), len(allowed)

        def rounded(positions: np.ndarray) -> np.ndarray:
            return allowed[np.minimum(positions.astype(int), span - 1)]

        positions, velocities = rng.uniform(0, span, shape), rng.uniform(-span, span, shape)
        own_best, own_scores = positions.copy(), search.score(rounded(positions), "no step")
        for _ in range(self.steps):
            pulls = self.l1 * rng.random(shape) * (own_best - positions)
            pulls += self.l2 * rng.random(shape) * (own_best[own_scores.argmin()] - positions)
            velocities = np.clip(self.w * velocities + pulls, -span, span)
            positions = np.clip(positions + velocities, 0, span)
            scores = search.score(rounded(positions), "one step")
            better = scores < own_scores
            own_best[better], own_scores[better] = positions[better], scores[better]
