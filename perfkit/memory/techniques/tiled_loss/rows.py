"""Formulas for a matrix, of which any rows can be computed without the others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.storages import PLAIN_TYPES, copy_of, lazy_copy_of
from perfkit.formats.sizes import MIB
from perfkit.measure.listeners import REPEATED_PRODUCTS
from perfkit.measure.step_clock import Stamp
from perfkit.memory.techniques.tiled_loss.operands import KeptOperand
from perfkit.recompute import raw_access

_TILES_WITHOUT_LOGITS = 32  # for a gradient that does not read them
_MOST_TILE_ELEMENTS = 64 * MIB
_ROW_MULTIPLE = 16  # A CUDA kernel's order of sums depends on each row's alignment.
_SMALL_BYTES = 64 * 2**10
_linear = torch.nn.functional.linear  # whatever that name has become
Read = Callable[["Rows", np.ndarray], Tensor]


@dataclass(eq=False)
class Logits:
    """What happened to one projection's output in one step."""

    site: tuple[str, int, int]  # the function, and the widths of its output and its input
    nbytes: int
    device: str
    tiles: int
    is_reduced: bool = False  # along its rows, on the way to a gradient
    is_needed_whole: bool = False  # likewise
    is_rounded: bool = False  # An op on its tiles may give other bits than on the whole.
    can_be_fused: bool = False  # Its whole gradient came from one cross-entropy.
    timings: list[tuple[Stamp, Stamp]] | None = field(default=None, repr=False)  # of the projection's tiles
    rows_computed: float = 0.0  # as a multiple of all rows

    @contextmanager
    def projecting(self, device: torch.device, share: float) -> Iterator[None]:
        """Surrounds the projection of that share of the rows."""
        gpu = device if device.type == "cuda" else None
        start = None if self.timings is None else Stamp(gpu)
        yield
        self.rows_computed += share
        if self.timings is not None and start is not None:
            self.timings.append((start, Stamp(gpu)))


class Rows:
    """A matrix of `count` rows."""

    parents: Sequence[Rows] = ()
    logits: Logits | None = None  # set on a projection's output

    def __init__(self, count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.count, self.width, self.dtype, self.device = count, width, dtype, device

    def compute(self, picks: np.ndarray, read: Read) -> Tensor:
        """Returns the rows with these numbers. `read` gives a parent's."""
        raise NotImplementedError

    def parent_picks(self, picks: np.ndarray) -> np.ndarray:
        """Returns the parents' row for each of these, or -1 where it has none."""
        return picks

    def ancestors(self) -> list[Rows]:
        """Returns this formula and all that it reads, each once."""
        found = [self]
        for rows in found:
            found += [parent for parent in dict.fromkeys(rows.parents) if parent not in found]
        return found

    def all_logits(self) -> list[Logits]:
        return [rows.logits for rows in self.ancestors() if rows.logits is not None]

    def tiles(self, times_as_large: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yields the matrix from top to bottom. Let go of each tile before asking for the next."""
        ancestors = self.ancestors()
        readers = Counter(parent for rows in ancestors for parent in rows.parents)
        tiles = max((rows.logits.tiles for rows in ancestors if rows.logits), default=_TILES_WITHOUT_LOGITS)
        size = _tile_rows(
            self.count, max(rows.width for rows in ancestors), math.ceil(tiles / times_as_large)
        )
        for start in range(0, max(self.count, 1), size):
            stop = min(start + size, self.count)
            yield slice(start, stop), _Tile(readers).read(self, np.arange(start, stop))

    def whole(self, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = torch.empty(self.count, self.width, dtype=self.dtype, device=self.device)
        for span, tile in self.tiles():
            out[span] = tile
            del tile
        return out

    def reads_only_own_row_of(self, source: Rows) -> bool:
        """Whether each row reads only the row of `source` with its own number, and so may replace it."""
        own = np.arange(self.count)
        pending, seen = [(self, own)], set()
        while pending:
            rows, picks = pending.pop()
            if rows is source and ((picks != own) & (picks >= 0)).any():
                return False
            if (key := (rows, picks.tobytes())) not in seen:
                seen.add(key)
                pending += [(parent, rows.parent_picks(picks)) for parent in rows.parents]
        return True


def _tile_rows(count: int, width: int, tiles: int) -> int:
    rows = min(math.ceil(count / tiles), _MOST_TILE_ELEMENTS // max(width, 1))
    return max(1, math.ceil(rows / _ROW_MULTIPLE)) * _ROW_MULTIPLE


class _Tile:
    """Computes one tile, and holds a part of it only if it will be read again."""

    def __init__(self, readers: Counter[Rows]) -> None:
        self._unread = readers.copy()
        self._held: dict[Rows, dict[bytes, Tensor]] = {}

    def read(self, rows: Rows, picks: np.ndarray) -> Tensor:
        self._unread[rows] -= 1
        held = self._held.setdefault(rows, {}) if self._unread[rows] > 0 else self._held.pop(rows, {})
        if (key := picks.tobytes()) not in held:
            held[key] = rows.compute(picks, self.read)
        return held[key]


def index_of(picks: np.ndarray, device: torch.device) -> slice | Tensor:
    if not len(picks) or (np.diff(picks) == 1).all():
        return slice(int(picks[0]), int(picks[-1]) + 1) if len(picks) else slice(0)
    return torch.from_numpy(picks).to(device)


def unchanging(tensor: Tensor) -> Tensor:
    """Returns a copy that later writes leave alone. A large one takes no memory until such a write."""
    if type(tensor) not in PLAIN_TYPES:
        return tensor.clone()
    storage = tensor.untyped_storage()
    raw_access.before_lazy_copy()
    copy = copy_of(storage) if storage.nbytes() <= _SMALL_BYTES else lazy_copy_of(storage)
    return tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())


class StoredRows(Rows):
    """The rows of a real tensor, along its last dimension."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(math.prod(tensor.shape[:-1]), tensor.size(-1), tensor.dtype, tensor.device)
        try:
            self.tensor = tensor.view(self.count, self.width)
        except RuntimeError:  # It is broadcast or transposed.
            self.tensor = tensor

    def compute(self, picks: np.ndarray, read: Read) -> Tensor:
        if self.tensor.dim() == 2:
            return self.tensor[index_of(picks, self.device)]
        places = np.unravel_index(picks, self.tensor.shape[:-1])
        return self.tensor[tuple(torch.from_numpy(place.copy()).to(self.device) for place in places)]


class ProjectedRows(Rows):
    """`hidden @ weight.T + bias`, of the operands as they are now. Backward reads them as they are then."""

    needs: Sequence[bool] = ()  # whether the input, the weight and the bias need gradients
    weight_dtype: torch.dtype  # before autocast
    has_a_loss = False
    fused: Any = None  # its `FusedLoss`

    def __init__(self, hidden: KeptOperand, weight: KeptOperand, bias: Tensor | None) -> None:
        self.hidden, self.weight, self._bias = hidden.live, weight.live, bias
        super().__init__(self.hidden.size(0), self.weight.size(0), self.hidden.dtype, self.hidden.device)
        self._operands = hidden, weight

    @property
    def may_have_changed(self) -> bool:
        return any(operand.may_have_changed for operand in self._operands)

    def compute(self, picks: np.ndarray, read: Read | None = None) -> Tensor:
        assert self.logits is not None
        hidden, weight = (operand.as_it_was() for operand in self._operands)
        is_repeated = self.logits.rows_computed > 1 - 0.5 / self.count
        with (
            REPEATED_PRODUCTS.told(is_repeated),
            self.logits.projecting(self.device, len(picks) / self.count),
        ):
            return _linear(hidden[index_of(picks, self.device)], weight, self._bias)

    def whole(self, out: Tensor | None = None) -> Tensor:
        return self.compute(np.arange(self.count))


class MappedRows(Rows):
    """A function of the same rows of its parents."""

    def __init__(self, function: Callable[..., Tensor], parents: Sequence[Rows], op: str = "") -> None:
        first = parents[0]
        none = function(*(torch.empty(0, p.width, dtype=p.dtype, device=p.device) for p in parents))
        super().__init__(first.count, none.size(1), none.dtype, first.device)
        self._function, self.parents, self.op = function, parents, op
        self._depth: int = 1 + max(map(_depth_of, parents))

    def compute(self, picks: np.ndarray, read: Read) -> Tensor:
        # The longest chain comes first, while no other operand's tile is held.
        order = sorted(range(len(self.parents)), key=lambda at: -_depth_of(self.parents[at]))
        tiles = {at: read(self.parents[at], picks) for at in order}
        return self._function(*(tiles[at] for at in range(len(order))))


def _depth_of(rows: Rows) -> int:
    return getattr(rows, "_depth", 0)


class PickedRows(Rows):
    """Some rows of another matrix, in any order, and zeros where `index` is -1."""

    def __init__(self, parent: Rows, index: np.ndarray) -> None:
        super().__init__(len(index), parent.width, parent.dtype, parent.device)
        self.parents, self._index, self._depth = (parent,), index, _depth_of(parent)

    def parent_picks(self, picks: np.ndarray) -> np.ndarray:
        return np.append(self._index, -1)[picks]

    def compute(self, picks: np.ndarray, read: Read) -> Tensor:
        wanted = self._index[picks]
        (present,) = np.nonzero(wanted >= 0)
        found = read(self.parents[0], wanted[present])
        if len(present) == len(picks):
            return found
        tile = found.new_zeros(len(picks), self.width)
        tile[index_of(present, self.device)] = found
        return tile


class ZeroRows(Rows):
    """A matrix of zeros."""

    def compute(self, picks: np.ndarray, read: Read) -> Tensor:
        return torch.zeros(len(picks), self.width, dtype=self.dtype, device=self.device)
