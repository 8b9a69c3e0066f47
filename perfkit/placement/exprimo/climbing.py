"""Exhaustive search and hill climbing."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from pydantic import NonNegativeInt

from perfkit.errors import PerfkitError
from perfkit.placement.planning.search import Optimizer, Search, Space
from perfkit.placement.planning.variation import with_one_gene_redrawn

MOST_PLACEMENTS = 10**7
_BATCH = 2**14


class Exhaustive(Optimizer):
    """Scores every possible placement."""

    def planned_steps(self, space: Space) -> int:
        devices = len(space.allowed)
        if space.genes * math.log(devices) > math.log(MOST_PLACEMENTS + 0.5):
            raise PerfkitError(
                f"linear_search would try {devices}^{space.genes} placements, which is too large: "
                f"its limit is {MOST_PLACEMENTS:,}. Use the optimizer auto, or colocate layers."
            )
        return devices**space.genes

    def run(self, search: Search) -> None:
        space = search.space
        count, devices = self.planned_steps(space), len(space.allowed)
        powers = devices ** np.arange(space.genes)[::-1]
        for start in range(0, count, _BATCH):
            numbers = np.arange(start, min(start + _BATCH, count))
            search.score(space.allowed[numbers[:, None] // powers % devices])


class HillClimber(Optimizer):
    """Starts with all layers on the first device, and takes the first better neighbour until none is left."""

    def planned_steps(self, space: Space) -> None:
        return None

    def run(self, search: Search) -> None:
        search.score_one(search.space.trivial()[0])
        while True:
            current = search.best
            if all(
                search.score_one(other) >= current.score for other in _neighbours(current.genes, search.space)
            ):
                return


def _neighbours(placement: np.ndarray, space: Space) -> Iterator[np.ndarray]:
    """Yields each placement in which one gene has moved to the next or the previous device."""
    for gene, position in enumerate(np.searchsorted(space.allowed, placement)):
        for other in (position + 1, position - 1):
            if 0 <= other < len(space.allowed):
                neighbour = placement.copy()
                neighbour[gene] = space.allowed[other]
                yield neighbour


class RandomHillClimber(Optimizer):
    """Changes one random gene of the best placement at each step, and keeps any improvement."""

    steps: NonNegativeInt = 5000

    def planned_steps(self, space: Space) -> int:
        return self.steps

    def run(self, search: Search) -> None:
        search.score(search.space.random(1, search.rng), "no step")
        for _ in range(self.steps):
            search.score_one(with_one_gene_redrawn(search.best.genes, search.space, search.rng))
