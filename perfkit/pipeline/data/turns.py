"""A loader that deals the batches of all ranks' shares to the replicas, so that each is used once."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from perfkit.microbatch.slicing import CannotSlice, sliced
from perfkit.pipeline.data.shares import Shares
from perfkit.trainer.batches import collated_shapes

_Held = tuple[int, Any]  # a rank, and on that rank its batch


class Turns:
    """Stands for a loader, whose attributes it shows. All ranks of the pool iterate it together.

    The shares may be of any lengths. Every replica gets equally many batches, so that none waits for another.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares, self.loader = shares, shares.loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        # At once, since a loader draws its seed when it is asked for an iterator.
        return self._deal(self._in_turn(*self._shares.start()))

    def _in_turn(self, owners: list[int], batches: Iterator[Any]) -> Iterator[_Held]:
        pool, waiting = self._shares.pool, deque(owners)
        while waiting:
            owner = waiting.popleft()
            taken = list(itertools.islice(batches, 1)) if owner == pool.rank else []
            if pool.broadcast(bool(taken), owner):
                waiting.append(owner)
                yield owner, taken[0] if taken else None

    def _deal(self, held: Iterator[_Held]) -> Iterator[Any]:
        pool, count = self._shares.pool, self._shares.replicas
        while hand := list(itertools.islice(held, count)):
            if len(hand) == count:
                yield self._own_of(hand)
            else:
                rest = [pool.broadcast(batch, owner) for owner, batch in hand]
                yield _spread(rest, count)[pool.rank // self._shares.row.size]

    def _own_of(self, hand: list[_Held]) -> Any:
        """Each batch goes to one replica, from the rank that loaded it."""
        pool, row, own, source = self._shares.pool, self._shares.row, None, 0
        for replica, (owner, batch) in enumerate(hand):
            first, is_ours = replica * row.size, replica == pool.rank // row.size
            if owner // row.size == replica:
                if is_ours:
                    own, source = batch, owner - first
            elif pool.rank == owner:
                pool.send(batch, first)
            elif pool.rank == first:
                own = pool.receive(owner)
        return row.broadcast(own, source)


class SizedTurns(Turns):
    """`Turns` for a loader with a length."""

    def __init__(self, shares: Shares, length: int) -> None:
        super().__init__(shares)
        self._length = length

    def __len__(self) -> int:
        return self._length


def _spread(batches: list[Any], count: int) -> list[Any]:
    """Makes `count` batches of a pass's last few, by halving the largest.

    If they cannot be sliced, replicas take the same batch. The average of their gradients is then its own.
    """
    while len(batches) < count:
        at = max(range(len(batches)), key=lambda at: _samples_in(batches[at]))
        if (samples := _samples_in(batches[at])) < 2:
            break
        try:
            batches[at : at + 1] = [piece.batch for piece in sliced(batches[at], samples, 2)]
        except CannotSlice:
            break
    return list(itertools.islice(itertools.cycle(batches), count))


def _samples_in(batch: Any) -> int:
    sizes = {shape[0] for shape in collated_shapes(batch) if shape}
    return sizes.pop() if len(sizes) == 1 else 0
