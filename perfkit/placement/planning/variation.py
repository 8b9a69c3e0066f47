"""The mutations, crossovers and selections that optimizers share. Each takes and gives rows of genes."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from numpy.random import Generator
from pydantic import Field

from perfkit.errors import PerfkitError
from perfkit.placement.planning.search import Space

Rate = Annotated[float, Field(ge=0, le=1)]
ZoneEnd = Annotated[float, Field(gt=0, le=1)]


def chosen(rate: float | np.ndarray, shape: int | tuple[int, ...], rng: Generator) -> np.ndarray:
    return rng.random(shape) < rate


def with_one_gene_redrawn(placement: np.ndarray, space: Space, rng: Generator) -> np.ndarray:
    changed = placement.copy()
    changed[int(rng.random() * space.genes)] = space.allowed[int(rng.random() * len(space.allowed))]
    return changed


def with_copies(rows: np.ndarray, copying: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Where `copying`, a gene takes the device that the gene before it has in `source`."""
    return np.where(copying, np.concatenate([rows[:, :1], source[:, :-1]], axis=1), rows)


def with_zones(rows: np.ndarray, end_rate: float, space: Space, rng: Generator) -> np.ndarray:
    """Moves a random range of genes in each row to one device. Its length is geometrically distributed."""
    column = (len(rows), 1)
    offsets = np.arange(space.genes) - rng.integers(space.genes, size=column)
    inside = (offsets >= 0) & (offsets < rng.geometric(end_rate, column))
    return np.where(inside, rng.choice(space.allowed, column), rows)


def with_a_device_replaced(rows: np.ndarray, space: Space, rng: Generator) -> np.ndarray:
    """Moves everything on one random device of each row to another."""
    leaving = np.take_along_axis(rows, rng.integers(space.genes, size=(len(rows), 1)), axis=1)
    return np.where(rows == leaving, rng.choice(space.allowed, (len(rows), 1)), rows)


def crossover_masks(count: int, genes: int, points: int | None, rng: Generator) -> np.ndarray:
    """Returns True where a child takes the second parent's gene. `points=None` is uniform crossover."""
    if points is None:
        return chosen(0.5, (count, genes), rng)
    cuts = np.zeros((count, genes), dtype=bool)
    cuts[:, 1:] = rng.permuted(np.tile(np.arange(genes - 1) < points, (count, 1)), axis=1)
    return np.logical_xor.accumulate(cuts, axis=1)


def tournament(scores: np.ndarray, count: int, size: int, rng: Generator) -> np.ndarray:
    entrants = rng.integers(len(scores), size=(count, size))
    return entrants[np.arange(count), scores[entrants].argmin(axis=1)]


def worth_measuring(scores: np.ndarray, most: int | None, threshold_ms: float | None) -> np.ndarray:
    """Returns the rows that go on to the real evaluator, best first."""
    order = np.argsort(scores, kind="stable")
    kept = order[scores[order] <= (threshold_ms or np.inf)][:most]
    if not len(kept):
        raise PerfkitError(
            f"benchmarking_time_threshold is {threshold_ms:g} ms, but the best simulated score is "
            f"{scores.min():.2f}. Raise it, or leave it out."
        )
    return kept
