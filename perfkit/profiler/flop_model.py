"""A batch's operations, from the few batches that were counted."""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

_SHAPES_KEPT, _COUNTS_KEPT, _ANSWERS_KEPT = 32, 8, 4096
_TOLERANCE = 0.03


class BatchShape(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    samples: int | None

    def terms(self) -> list[float]:
        """Work for each sample, for each element, and for each pair of a sample's elements (attention)."""
        samples, elements = self.samples or 1, sum(map(math.prod, self.shapes))
        return [samples, elements, elements**2 / samples]


class FlopModel:
    """Other shapes get a figure only from a formula that the counted ones bear out."""

    def __init__(self) -> None:
        self._counts: dict[BatchShape, deque[int]] = {}
        self._answers: dict[BatchShape, float | None] = {}

    def add(self, shape: BatchShape, flops: int) -> None:
        counts = self._counts[shape] = self._counts.pop(shape, deque(maxlen=_COUNTS_KEPT))
        counts.append(flops)
        if len(self._counts) > _SHAPES_KEPT:
            del self._counts[next(iter(self._counts))]
        self._answers.clear()

    def flops(self, shape: BatchShape) -> float | None:
        if shape not in self._answers:
            if len(self._answers) == _ANSWERS_KEPT:
                self._answers.clear()
            counts = self._counts.get(shape)
            self._answers[shape] = statistics.fmean(counts) if counts else self._predict(shape)
        return self._answers[shape]

    def _predict(self, shape: BatchShape) -> float | None:
        if not self._counts:
            return None
        known = np.array([counted.terms() for counted in self._counts], dtype=float)
        flops = np.array([statistics.fmean(counts) for counts in self._counts.values()])
        scale = known.max(axis=0).clip(min=1)
        known, terms = known / scale, np.array(shape.terms()) / scale
        weights, _, rank, _ = np.linalg.lstsq(known, flops, rcond=1e-9)
        is_spanned = np.allclose(terms @ np.linalg.pinv(known, 1e-9) @ known, terms)
        # Like samples take like work. Any other formula needs a count to spare, which checks it.
        is_checked = len(known) > rank or (rank == 1 and shape.samples is not None)
        fits = np.allclose(known @ weights, flops, rtol=_TOLERANCE)
        return max(0.0, float(terms @ weights)) if is_spanned and is_checked and fits else None
