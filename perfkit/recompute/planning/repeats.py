"""Plans repeated blocks once: a few blocks from the middle of a deep model stand for all of them.

A trial on those is as cheap as on a small model, so the search can afford to leave a local optimum.
"""

from __future__ import annotations

import numpy as np

from perfkit.recompute.planning.problem import NBYTES, NO_LEVEL, READ, RecomputeProblem, StepArrays

_SAMPLED_BLOCKS = 6
_FEWEST_BLOCKS = 24


class BlockSample:
    """The part of a problem between the values `first` and `end`. The values outside it count as kept."""

    def __init__(self, problem: RecomputeProblem, first: int, end: int) -> None:
        self._problem = problem
        self._is_inside = np.zeros(len(problem.saved), dtype=bool)
        self._is_inside[first:end] = True
        self.moves = problem.moves_among(range(first, end))
        self._sources = np.arange(len(problem.saved))  # whose state each value takes
        twins, spans = problem.moves.twins, problem.moves.twin_spans
        for start, stop in np.unique(spans[self.moves.free][:, [0, 2]], axis=0):
            group = twins[start:stop]
            inside = group[self._is_inside[group]]
            self._sources[group] = inside[np.arange(len(group)) * len(inside) // len(group)]

    @classmethod
    def of(cls, problem: RecomputeProblem) -> BlockSample | None:
        """Returns None for a model with few repeated blocks, or on several devices."""
        spans = problem.moves.twin_spans
        sizes = spans[:, 2] - spans[:, 0]
        if len(problem.graph.devices) > 1 or sizes.max(initial=0) < _FEWEST_BLOCKS:
            return None
        usual = np.bincount(sizes[sizes >= _FEWEST_BLOCKS]).argmax()
        start, _, stop = spans[np.argmax(sizes == usual)]
        middle = (start + stop) // 2
        return cls(problem, problem.moves.twins[middle], problem.moves.twins[middle + _SAMPLED_BLOCKS])

    def model(self, excess_bytes: int) -> StepArrays:
        """Returns arrays in which the sample must give up its share of the excess by the end of forward."""
        whole = self._problem.model()
        saved = whole.values[:, NBYTES] * self._problem.saved
        limit = saved[self._is_inside].sum() * (1 - excess_bytes / max(saved.sum(), 1))
        events = whole.events[self._is_inside[whole.events[:, 1]]]
        unlimited = np.full((len(events), 1), NO_LEVEL)
        levels = unlimited.copy()
        levels[np.argmax(events[:, 0] == READ) - 1] = -int(limit)
        return whole._replace(events=events, start_levels=unlimited, peak_levels=levels)

    def spread(self, states: np.ndarray) -> np.ndarray:
        """Returns the whole model's plan: each sampled block's plan goes to an equal run of blocks."""
        return states[self._sources]
