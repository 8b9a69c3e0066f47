"""Finds out which ranks' loaders hold a share of the data, and which only repeat another rank's.

A loader may learn its rank in any way, even in a worker. So the test is by its first batch, which all of a
replica's ranks load from one random state.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader

from perfkit.core.rng import Randomness
from perfkit.core.trees import leaves_in
from perfkit.core.warn import WarnOnce
from perfkit.distributed.group import Group
from perfkit.distributed.skeleton import separate
from perfkit.trainer.batches import is_column

Start = tuple[list[int], Iterator[Any]]  # the pool's ranks that have a share, and this rank's batches


class Shares:
    """One loader on each rank of a pool of replicas. Every method is collective."""

    def __init__(self, loader: Any, row: Group, pool: Group) -> None:
        self.loader, self.row, self.pool = loader, row, pool
        self.replicas = pool.size // row.size
        self._randomness, self._say = Randomness(row.device), WarnOnce()
        self._started: Start | None = None

    def start(self) -> Start:
        """Begins a pass. The ranks are in the order of their turns, in which the replicas alternate."""
        started, self._started = self._started, None
        return started or self._start(self.loader)

    def _start(self, loader: Any) -> Start:
        self._randomness.set_all(self.row.broadcast(self._randomness.of_all(), 0))
        batches = iter(loader)
        first = list(itertools.islice(batches, 1))
        digests, width = self.pool.all_gather_object(_digest(first[0]) if first else None), self.row.size
        rows = [digests[at : at + width] for at in range(0, len(digests), width)]
        owners = [
            replica * width + rank
            for rank in range(width)
            for replica, row in enumerate(rows)
            if row[rank] is not None and row.index(row[rank]) == rank
        ]
        if any(owner % width for owner in owners) and self.pool.global_rank(self.pool.rank) == 0:
            line = (
                "The ranks' loaders give different batches, so PipelineStrategy takes each for a share of "
                "the data, and runs them in turn. If they are the same data, seed the loader alike on "
                "all ranks."
            )
            self._say(line, "shares", rank_zero_info)
        return owners, itertools.chain(first, batches if self.pool.rank in owners else ())

    def lengths(self, own: int, *, may_start: bool) -> list[int]:
        """Returns each share's length. With `may_start`, the pass that it begins is the next one."""
        if may_start or isinstance(self.loader, Iterator):
            owners, _ = self._started = self._start(self.loader)
        else:
            with self._randomness.forked(), _unchanged(self.loader):
                # A copy, so that no persistent worker stays.
                owners, _ = self._start(
                    copy.copy(self.loader) if isinstance(self.loader, DataLoader) else self.loader
                )
        gathered = self.pool.all_gather_object(own)
        leaders = range(0, self.pool.size, self.row.size)
        return [gathered[rank] if rank in owners else 0 for rank in sorted({*owners, *leaders})]


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


@contextmanager
def _unchanged(loader: Any) -> Iterator[None]:
    """Puts back the counters and generators by which a loader shuffles each pass differently."""
    with ExitStack() as undo:
        for owner in (loader, getattr(loader, "dataset", None), *samplers_of(loader)):
            for name, value in getattr(owner, "__dict__", {}).items():
                if isinstance(value, torch.Generator):
                    undo.callback(value.set_state, value.get_state())
                elif type(value) is int:
                    undo.callback(vars(owner).__setitem__, name, value)
        yield


def _digest(batch: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for column in leaves_in(batch, is_column) or [batch]:
        skeleton, tensors = separate(column)
        digest.update(skeleton)
        for tensor in tensors:
            digest.update(_bytes_of(tensor))
    return digest.digest()


def _bytes_of(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()
