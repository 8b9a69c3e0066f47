"""What a deferred tensor and its views share, and what all of one step's share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.core.storages import storages_of
from perfkit.measure.step_clock import Stamp
from perfkit.memory.techniques.tiled_loss.rows import Logits, ProjectedRows, Rows, StoredRows, unchanging
from perfkit.recompute.values import no_ambient_state


class RowLayout(NamedTuple):
    """A tensor's shape and strides. Its rows run along `axis`, and are numbered over the other dimensions."""

    shell: Tensor  # on the meta device
    axis: int

    @classmethod
    def dense(cls, shape: Sequence[int], axis: int, like: Tensor | None = None) -> RowLayout:
        """Returns a contiguous layout, or one with its dimensions in the same order as `like` has them."""
        order = (
            range(len(shape)) if like is None else sorted(range(len(shape)), key=lambda d: -like.stride()[d])
        )
        strides, size = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim], size = size, size * max(shape[dim], 1)
        return cls(torch.empty_strided(shape, strides, device="meta"), axis)

    @property
    def others(self) -> tuple[int, ...]:
        shape = self.shell.shape
        return (*shape[: self.axis], *shape[self.axis + 1 :])

    def shaped(self, matrix: Tensor) -> Tensor:
        """Returns a view of a matrix's rows in this layout's dimensions, at the matrix's own width."""
        return matrix.view(*self.others, matrix.size(1)).movedim(-1, self.axis)


class Tiling:
    """One step's deferred tensors.

    Args:
        exact: An op whose tiles might round otherwise than the whole gets the real tensor.
        on_bytes: Told of each change in what plain training would hold for them on a device.
        fuses: A cross-entropy takes its gradients in forward.
    """

    def __init__(
        self,
        exact: bool,
        on_bytes: Callable[[str, int], None] | None = None,
        tiles: int = 16,
        fuses: bool = False,
    ) -> None:
        self.exact, self.on_bytes, self.tiles, self.fuses = exact, on_bytes, tiles, fuses
        self.logits: list[Logits] = []
        self.forward_timings: list[tuple[Stamp, Stamp]] = []
        self.deferred: weakref.WeakSet[Contents] = weakref.WeakSet()

    def may_round(self, rows: Rows) -> bool:
        """Returns whether an op on these rows may add up in another order, and notes that one has."""
        for logits in () if self.exact else rows.all_logits():
            logits.is_rounded = True
        return not self.exact

    def count_briefly(self, rows: Rows, copies: int) -> None:
        """Notes that plain training would hold that many more copies of these rows during one op."""
        if self.on_bytes is not None:
            for sign in (1, -1):
                self.on_bytes(str(rows.device), sign * copies * rows.count * rows.width * rows.dtype.itemsize)

    @contextmanager
    def timed(self, device: torch.device) -> Iterator[None]:
        """Surrounds a pass over the tiles in forward, which backward will repeat."""
        gpu = device if device.type == "cuda" else None
        start = Stamp(gpu) if self.on_bytes else None
        yield
        if start is not None:
            self.forward_timings.append((start, Stamp(gpu)))

    def before_update(self, weights: Collection[Tensor] | None = None) -> None:
        """Computes what the user still holds of the logits from these weights, or from any."""
        if not self.deferred:
            return
        updated = None if weights is None else {id(s) for weight in weights for s in storages_of(weight)}
        for contents in list(self.deferred):
            projections = [rows for rows in contents.rows.ancestors() if isinstance(rows, ProjectedRows)]
            if any(
                updated is None or not updated.isdisjoint(map(id, storages_of(rows.weight)))
                for rows in projections
            ):
                contents.compute()


class Contents:
    """Stands for the storage that plain training would allocate. It is a formula until needed whole."""

    def __init__(self, tiling: Tiling, rows: Rows, layout: RowLayout) -> None:
        self.tiling, self.rows, self.layout = tiling, rows, layout
        self.real: Tensor | None = None
        tiling.deferred.add(self)
        self._uncount: Callable[[], object] = _nothing
        if tiling.on_bytes is not None:
            device, nbytes = str(rows.device), rows.count * rows.width * rows.dtype.itemsize
            tiling.on_bytes(device, nbytes)
            self._uncount = weakref.finalize(self, tiling.on_bytes, device, -nbytes)

    def compute(self, over: StoredRows | None = None) -> Tensor:
        """Returns the real tensor, written over the stored logits `over` if nothing else needs those."""
        if self.real is None:
            rows, layout = self.rows, self.layout
            with no_ambient_state():
                if isinstance(rows, StoredRows):
                    matrix = unchanging(rows.tensor)
                else:
                    matrix = rows.whole(over.tensor if over and self._may_replace(over) else None)
                self.real = layout.shaped(matrix)
                if self.real.stride() != layout.shell.stride():
                    wanted = matrix.new_empty_strided(layout.shell.shape, layout.shell.stride())
                    self.real = wanted.copy_(self.real)
            self.tiling.deferred.discard(self)
            self._uncount()
            del self.rows
        return self.real

    def _may_replace(self, stored: StoredRows) -> bool:
        rows = self.rows
        if (rows.count, rows.width, rows.dtype) != (stored.count, stored.width, stored.dtype):
            return False
        others = (other for other in self.tiling.deferred if other is not self)
        is_needed = any(stored in other.rows.ancestors() for other in others)
        return not is_needed and stored.tensor.is_contiguous() and rows.reads_only_own_row_of(stored)


def _nothing() -> None:
    return None
