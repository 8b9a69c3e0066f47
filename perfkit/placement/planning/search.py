"""The interface between optimizers and whatever scores placements.

An optimizer gets a `Search`, and calls its `score` on rows of genes. Behind that stands an
`Evaluator`: the simulator, or real training steps.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from perfkit.formats.files import Record
from perfkit.simulator.simulator import Scores

# Takes rows of genes and, perhaps, a cutoff for each: a time above its cutoff need not be exact.
Evaluator = Callable[[np.ndarray, np.ndarray | None], Scores]
Counting = Literal["a step each", "one step", "no step"]
Niche = tuple[int, int, int]


@dataclass(frozen=True)
class Space:
    """The placements that a search can choose from.

    A gene is the device of a group of layers that move together. Genes are in running order.
    """

    device_count: int
    allowed: np.ndarray  # the devices that a gene may take
    edges: np.ndarray  # pairs of genes, between which a tensor passes
    # Hints, for an optimizer that wants a good first guess.
    edge_bytes: np.ndarray
    gene_ms: np.ndarray  # gene x device
    gene_bytes: np.ndarray
    capacity: np.ndarray
    batches: int
    jobs_per_placement: int  # the cost of one evaluation
    most_shards: np.ndarray
    # Gene values from `device_count` on stand for these sets of devices.
    shard_sets: list[tuple[int, ...]] = field(default_factory=list)
    _shard_values: dict[tuple[int, ...], int] = field(default_factory=dict)

    @property
    def genes(self) -> int:
        return len(self.gene_bytes)

    def trivial(self) -> np.ndarray:
        """Returns, for each device, the placement with everything on it."""
        return np.repeat(self.allowed[:, None], self.genes, axis=1)

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.allowed, (count, self.genes))

    def devices_of(self, value: int) -> tuple[int, ...]:
        return (value,) if value < self.device_count else self.shard_sets[value - self.device_count]

    def value_of(self, devices: set[int]) -> int:
        key = tuple(sorted(devices))
        if len(key) > 1 and key not in self._shard_values:
            self._shard_values[key] = self.device_count + len(self.shard_sets)
            self.shard_sets.append(key)
        return self._shard_values[key] if len(key) > 1 else key[0]


class Elite(NamedTuple):
    """A placement with its score: the best of a search, a generation or a niche."""

    score: float
    genes: np.ndarray


class Improvement(NamedTuple):
    """A point in a search's history at which the best score improved."""

    step: int
    evaluation: int
    score: float
    measured: bool  # by the real evaluator


@dataclass(frozen=True)
class Archive:
    """MAP-Elites' best placement in each niche: main device, devices used and number of jumps."""

    shape: Niche
    elites: dict[Niche, Elite]

    def best_first(self) -> list[tuple[Niche, Elite]]:
        return sorted(self.elites.items(), key=lambda entry: entry[1].score)


class Search:
    """Scores placements for an optimizer, and remembers the best and how it was reached."""

    def __init__(
        self,
        space: Space,
        evaluator: Evaluator,
        *,
        seed: int = 0,
        real_evaluator: Evaluator | None = None,
        on_progress: Callable[[Search], None] | None = None,
    ) -> None:
        self.space, self.rng = space, np.random.default_rng(seed)
        self.step = self.evaluations = 0
        self.best = Elite(np.inf, space.trivial()[0])
        self.history: list[Improvement] = []
        self.measuring = False
        self.generations: dict[int, Elite] = {}  # the saved ones
        self.archive: Archive | None = None
        self.archive_logs: dict[str, Archive] = {}
        self._evaluator, self._real_evaluator, self._on_progress = evaluator, real_evaluator, on_progress
        self._best_is_stale = False

    def score(self, placements: np.ndarray, counting: Counting = "a step each") -> np.ndarray:
        """Returns each placement's score. Lower is better."""
        return self.score_in_parts(placements, counting).total

    def score_one(self, placement: np.ndarray, counting: Counting = "a step each") -> float:
        return float(self.score(placement[None], counting)[0])

    def score_in_parts(
        self, placements: np.ndarray, counting: Counting = "a step each", cutoffs_ms: np.ndarray | None = None
    ) -> Scores:
        # A row that may be the best so far is always scored in full.
        scores = self._evaluator(placements, None if cutoffs_ms is None else cutoffs_ms.clip(self.best.score))
        totals, to_beat = scores.total, np.inf if self._best_is_stale else self.best.score
        steps = {"a step each": len(totals), "one step": 1, "no step": 0}[counting]
        for row in np.flatnonzero(totals < to_beat).tolist():
            if totals[row] < to_beat:
                to_beat, self._best_is_stale = float(totals[row]), False
                self.best = Elite(to_beat, placements[row].copy())
                step = self.step + min(row + 1, steps)
                self.history.append(Improvement(step, self.evaluations + row + 1, to_beat, self.measuring))
        self.step += steps
        self.evaluations += len(totals)
        if self._on_progress:
            self._on_progress(self)
        return scores

    def switch_to_real(self) -> None:
        """From here on scores are measured, and simulated ones no longer compete."""
        if self._real_evaluator is None:
            raise ValueError("This search has no real evaluator.")
        self._evaluator, self.measuring, self._best_is_stale = self._real_evaluator, True, True

    def best_after(self, steps: range) -> list[tuple[int, float]]:
        """Returns the best score so far, at each of `steps`."""
        places = np.searchsorted([point.step for point in self.history], steps, side="right")
        return [(step, self.history[at - 1].score) for step, at in zip(steps, places, strict=True) if at]


class Optimizer(Record):
    """A search algorithm. Its fields are the options that a run config can set."""

    @abstractmethod
    def run(self, search: Search) -> None: ...

    @abstractmethod
    def planned_steps(self, space: Space) -> int | None:
        """Returns the number of steps, or None if it is not known yet. Raises if the space is too large."""

    @property
    def needs_real_evaluator(self) -> bool:
        return False
