"""Generates the placements that `auto` tries, preferring cuts where little data crosses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations, pairwise, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from perfkit.placement.planning import auto_moves as moves
from perfkit.placement.planning.search import Space

_WINDOW = 6  # A cut is compared with those this many genes either way.
_MOST_RUNS, _GENES_PER_BATCH = 4, 500_000
_MOVE_WEIGHTS = {
    moves.NUDGE: 1.0,
    moves.SHIFT: 1.5,
    moves.SPLIT: 1.0,
    moves.REASSIGN: 0.7,
    moves.SWAP: 0.5,
    moves.BRANCH: 3.0,
    moves.ZONE: 1.0,
    moves.RECUT: 2.0,
    moves.GRAFT: 2.0,
}
_MOVE_KINDS = np.repeat(list(_MOVE_WEIGHTS), [round(10 * weight) for weight in _MOVE_WEIGHTS.values()])
_ANOTHER_MOVE, _MOST_MOVES = 0.25, 4


class CandidateGenerator:
    """Makes starting placements and random moves for one `Space`. Cut p lies before gene p."""

    def __init__(self, space: Space) -> None:
        self._space = space
        low, high = space.edges.min(axis=1, initial=space.genes), space.edges.max(axis=1, initial=0)
        crossing = np.zeros(space.genes + 1)
        np.add.at(crossing, low + 1, space.edge_bytes)
        np.add.at(crossing, high + 1, -space.edge_bytes)
        crossing = np.maximum(np.cumsum(crossing), 1.0)
        crossing[[0, -1]] = np.inf
        least_nearby = sliding_window_view(np.pad(crossing, _WINDOW, mode="edge"), 2 * _WINDOW + 1).min(
            axis=1
        )
        self._appeal = np.ones(space.genes + 1)
        self._appeal[1:-1] = (least_nearby[1:-1] / crossing[1:-1]) ** 3
        self._cheapest_cuts = np.argsort(crossing, kind="stable")[: space.genes - 1]

        own = np.arange(space.genes)
        neighbours = np.stack([own, own], axis=1)  # a parent and a child
        neighbours[high, 0], neighbours[low, 1] = low, high
        parents, children = (np.bincount(ends, minlength=space.genes) for ends in (high, low))
        continues = (parents[1:] == 1) & (children[:-1] == 1) & (neighbours[1:, 0] == own[:-1])
        branch = np.concatenate([[0], np.cumsum(~continues)])
        branches = np.stack(
            [np.searchsorted(branch, branch, "left"), np.searchsorted(branch, branch, "right")], 1
        )
        # A graft replaces a row's whole tail only from this gene on. With batches in flight, near copies
        # of an early leader would crowd out the rows that end up better.
        own_genes = space.genes // 4 if space.batches > 1 else 0
        self._tables = space.allowed, np.cumsum(self._appeal), branches, neighbours, own_genes
        self._branches = branches
        self._run_starts = np.empty(space.genes + 1, dtype=np.int64)

        self._speed = 1 / np.maximum(space.gene_ms.sum(axis=0), 1e-12)
        self._filled = np.cumsum(np.concatenate([[0], space.gene_bytes + 1.0]))
        self._spent = np.cumsum(np.concatenate([[0], space.gene_ms.min(axis=1) + 1e-12]))

    def simple_placements(self, most: int) -> Iterator[np.ndarray]:
        """Yields up to `most` placements of a few runs, on the fastest devices and the cheapest cuts."""
        for patterns, count in self._simple_patterns(most):
            cuts = np.array(list(combinations(np.sort(self._cheapest_cuts[:count]), patterns.shape[1] - 1)))
            lengths = np.diff(cuts, prepend=0, append=self._space.genes)
            batch = max(1, _GENES_PER_BATCH // self._space.genes)
            for pattern, start in product(patterns, range(0, len(lengths), batch)):
                part = lengths[start : start + batch]
                yield np.repeat(np.tile(pattern, len(part)), part.ravel()).reshape(len(part), -1)

    def count_simple_placements(self, most: int) -> int:
        return sum(
            len(rows) * math.comb(count, rows.shape[1] - 1) for rows, count in self._simple_patterns(most)
        )

    def _simple_patterns(self, most: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yields, for each number of runs, the device orders and how many cuts the budget allows."""
        space = self._space
        fastest = sorted(space.allowed.tolist(), key=lambda at: (-self._speed[at], -space.capacity[at]))[
            :_MOST_RUNS
        ]
        alike = {at: (self._speed[at], space.capacity[at]) for at in fastest}

        def is_first_of_its_kind(pattern: tuple[int, ...]) -> bool:
            """Whether identical devices appear in order. Any other order would repeat a placement."""
            used = list(dict.fromkeys(pattern))
            for kind in set(alike.values()):
                own = [at for at in used if alike[at] == kind]
                if own != [at for at in fastest if alike[at] == kind][: len(own)]:
                    return False
            return all(a != b for a, b in pairwise(pattern))

        for runs in range(2, _MOST_RUNS + 1):
            patterns = list(filter(is_first_of_its_kind, product(fastest, repeat=runs)))
            room, count = most if runs == _MOST_RUNS else most // 4, 0
            while count < len(self._cheapest_cuts) and len(patterns) * math.comb(count + 1, runs - 1) <= room:
                count += 1
            if patterns and count >= runs - 1:
                most -= len(patterns) * math.comb(count, runs - 1)
                yield np.array(patterns, dtype=np.int32), count

    def balanced_split(self, rng: Generator) -> np.ndarray:
        """Returns a random split over mostly fast devices, with about equal time or memory on each."""
        space = self._space
        appeal = self._speed[space.allowed] * rng.lognormal(
            0, 0.2 if rng.random() < 0.5 else 2.0, len(space.allowed)
        )
        devices = rng.permutation(space.allowed[np.argsort(-appeal)[: rng.integers(len(appeal)) + 1]])
        by_time = rng.random() < 0.5
        load = self._spent if by_time else self._filled
        shares = self._speed[devices] if by_time else np.minimum(space.capacity[devices], load[-1]) + 1.0
        shares = np.cumsum(shares * rng.lognormal(0, rng.random() ** 2 * 0.5, len(devices)))
        cuts = np.searchsorted(load, shares[:-1] / shares[-1] * load[-1])
        reach = rng.integers(_WINDOW + 1)
        nearby = (cuts[:, None] + np.arange(-reach, reach + 1)).clip(0, space.genes)
        cuts = nearby[np.arange(len(cuts)), (self._appeal[nearby] * rng.random(nearby.shape)).argmax(axis=1)]
        return np.repeat(devices, np.diff([0, *np.sort(cuts), space.genes]))

    def touch_ups(self, row: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Returns copies of `row` with one gene or branch moved. `numbers` index all such changes."""
        space = self._space
        whole_branch, device, gene = np.unravel_index(
            numbers % (2 * len(space.allowed) * space.genes), (2, len(space.allowed), space.genes)
        )
        low, high = np.where(whole_branch, self._branches[gene].T, (gene, gene + 1))[..., None]
        inside = (low <= np.arange(space.genes)) & (np.arange(space.genes) < high)
        return np.where(inside, space.allowed[device, None], row)

    def moved(self, rows: np.ndarray, rng: Generator) -> np.ndarray:
        """Returns each row after one or more random moves. A move that changes nothing is retried."""
        moved, again = rows.copy(), np.arange(len(rows))
        for _ in range(_MOST_MOVES):
            part, draws = moved[again], rng.random((len(again), moves.DRAWS))
            kinds = _MOVE_KINDS[rng.integers(len(_MOVE_KINDS), size=len(again))]
            moves.move(part, kinds, draws, rows, self._tables, self._run_starts)
            moved[again] = part
            again = again[(part == rows[again]).all(axis=1) | (rng.random(len(again)) < _ANOTHER_MOVE)]
            if not len(again):
                break
        return moved
