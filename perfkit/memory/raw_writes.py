"""Finds the writes that leave a tensor's version alone: through `.data`, NumPy or an address."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from perfkit._torch.tensors import no_dispatch, no_torch_function, storage_id
from perfkit.core.storages import storages_of
from perfkit.recompute import raw_access
from perfkit.recompute.checksums import checksum


class RawWrites:
    """Takes a tensor's checksum when the user's code first reaches its memory, until `close`."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._owners: dict[int, Tensor] | None = None  # by storage. Most steps never need them.
        self._before: list[tuple[Tensor, UntypedStorage, Tensor]] = []
        raw_access.observers.append(self._note)

    def _note(self, storage: UntypedStorage) -> None:
        if self._owners is None:
            self._owners = {storage_id(s): each for each in self._tensors() for s in storages_of(each)}
        if (owner := self._owners.pop(storage_id(storage), None)) is not None and storage.nbytes():
            self._before.append((owner, storage, checksum(storage, owner.dtype)))

    def written(self) -> set[int]:
        """Returns the ids of the tensors that have changed, or have been given other memory."""
        with no_torch_function(), no_dispatch():
            return {
                id(owner)
                for owner, storage, before in self._before
                if storage not in storages_of(owner)
                or not torch.equal(checksum(storage, owner.dtype), before)
            }

    def close(self) -> None:
        raw_access.observers.remove(self._note)
