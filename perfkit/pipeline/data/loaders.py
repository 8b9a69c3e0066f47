"""Prepares each loader for ranks that work on one batch together."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from perfkit.pipeline.data.shares import Shares, samplers_of
from perfkit.pipeline.data.turns import SizedTurns, Turns
from perfkit.pipeline.replicas.world import Replicas


class Loaders:
    """Gives a `DistributedSampler` the replicas for its ranks, and lets other loaders' shares take turns."""

    def __init__(
        self,
        replicas: Replicas,
        lightning_divides: bool,
        seed_worker: Callable[..., None],
        until_the_end: ExitStack,
    ) -> None:
        """With `lightning_divides`, the user leaves it to Lightning to divide a dataset with indices."""
        self._replicas, self._lightning_divides, self._undo = replicas, lightning_divides, until_the_end
        self._seed_worker = seed_worker
        self._retargeted: set[int] = set()

    def prepare(self, loader: Any, *, is_training: bool) -> Any:
        """Collective. Returns the loader, or one in its place."""
        loader, mesh = loader.loader if isinstance(loader, Turns) else loader, self._replicas.mesh
        if mesh.world.size == 1:
            return loader
        self._seed_workers(loader)
        is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if is_indexed and self._is_divided_rightly(loader):
            return loader
        # Replicas need not evaluate equally many batches, so there each keeps its own ranks' shares.
        shares = Shares(loader, mesh.row, mesh.world if is_training else mesh.row)
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            return Turns(shares)
        lengths = shares.lengths(length, may_start=is_training and not is_indexed)
        if is_indexed and len(lengths) == shares.replicas and len(set(lengths)) == 1:
            return loader
        return SizedTurns(shares, math.ceil(sum(lengths) / shares.replicas))

    def is_undivided(self, prepared: Any) -> bool:
        """Whether nothing suggests that the user's code divides this loader by rank."""
        return not isinstance(prepared, Turns) and not any(
            isinstance(sampler, DistributedSampler) and not self._lightning_put_in(sampler)
            for sampler in samplers_of(prepared)
        )

    def _lightning_put_in(self, sampler: Any) -> bool:
        return self._replicas.count > 1 and self._lightning_divides and id(sampler) not in self._retargeted

    def _is_divided_rightly(self, loader: DataLoader[Any]) -> bool:
        """Whether each replica's ranks are known to load the same batches, and the replicas equally many."""
        dividing = [sampler for sampler in samplers_of(loader) if getattr(sampler, "num_replicas", 1) > 1]
        return all(map(self._retarget, dividing)) if dividing else self._lightning_divides

    def _retarget(self, sampler: Any) -> bool:
        """Makes torch's sampler divide among the replicas. False for one that may count in its own way."""
        count, index = self._replicas.count, self._replicas.index
        if (
            type(sampler).__module__.startswith(("lightning", "pytorch_lightning"))
            and sampler.num_replicas == count
        ):
            return True
        is_torchs = type(sampler).__iter__ is DistributedSampler.__iter__
        if not is_torchs or sampler.num_replicas not in (count, self._replicas.mesh.world.size):
            return False
        if sampler.num_replicas != count:
            self._retargeted.add(id(sampler))
        size = len(sampler.dataset)
        own = size // count if sampler.drop_last else math.ceil(size / count)
        settings = {"num_replicas": count, "rank": index, "num_samples": own, "total_size": own * count}
        self._undo.callback(vars(sampler).update, {name: getattr(sampler, name) for name in settings})
        vars(sampler).update(settings)
        return True

    def _seed_workers(self, loader: Any) -> None:
        """`seed_everything(workers=True)` would seed by rank, and so give a replica's ranks other samples."""
        if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", True) is None:
            loader.worker_init_fn = functools.partial(self._seed_worker, rank=self._replicas.index)
            self._undo.callback(setattr, loader, "worker_init_fn", None)
