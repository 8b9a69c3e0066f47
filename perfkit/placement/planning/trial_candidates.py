"""Picks fast and varied placements for the tuner to try, from a MAP-Elites archive."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from perfkit.placement.planning.correction import Placement
from perfkit.placement.planning.fitting import quick_search
from perfkit.placement.planning.map_elites import MapElites, niches_of
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.search import Search

_STEPS, _SEED_SECONDS = 800, 0.1
# An elite is like a tried placement if they share a niche, or nearly all the work is on the same devices.
_LEAST_WORK_MOVED = 0.1
_WORTH_A_SECOND_LOOK = 0.95


class TrialCandidates:
    """Finds the next placement to try. Each search continues from the previous one's archive."""

    def __init__(self) -> None:
        self._elites: list[np.ndarray] = []

    def best_untried(self, problem: PlacementProblem, tried: Sequence[Placement]) -> np.ndarray | None:
        """Returns the fastest placement that fits and is unlike, or clearly faster than, each of `tried`."""
        space, rows = problem.space, np.array([_genes_of(problem, placement) for placement in tried])
        known = np.array([*rows, quick_search(problem, _SEED_SECONDS).best.genes, *self._elites])
        search = Search(space, problem.evaluate, seed=len(tried))
        MapElites(
            steps=len(known) + _STEPS,
            initial_size=0,
            selection="tournament",
            tournament_size=3,
            mutation_rate=1 / space.genes,
            zone_mutation_rate=0.5,
            zone_fail_rate=min(0.5, 4 / space.genes),
            replace_mutation_rate=0.25,
        ).run_from(search, known)
        assert search.archive is not None
        elites = search.archive.best_first()
        self._elites = [elite.genes for _, elite in elites]

        work = space.gene_ms.mean(axis=1) / (space.gene_ms.mean(axis=1).sum() or 1)
        niches = niches_of(rows, search.archive.shape, space)
        scores = np.array([problem.simulate(placement).score for placement in tried])
        overflows = problem.evaluate(np.array(self._elites)).overflow_bytes
        for (niche, elite), overflow in zip(elites, overflows, strict=True):
            alike = (niches == niche).all(axis=1) | ((rows != elite.genes) @ work < _LEAST_WORK_MOVED)
            if not overflow and elite.score < _WORTH_A_SECOND_LOOK * scores[alike].min(initial=np.inf):
                return elite.genes
        return None


def _genes_of(problem: PlacementProblem, placement: Placement) -> np.ndarray:
    """Returns a placement's genes. If it separates modules that share a gene, the first one decides."""
    row = np.zeros(problem.space.genes, dtype=np.int32)
    for owner, gene in reversed(problem.genes.items()):
        row[gene] = placement[owner]
    return row
