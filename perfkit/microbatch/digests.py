"""A few figures for each slice of a tensor, by which runs on different rows are compared."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit._torch.dispatch import no_autocast, no_dispatch_modes

_ELEMENTS_AT_ONCE = 2**17  # since a copy of the logits could be the peak
_PERIOD = 1009


class Digest(NamedTuple):
    """Enough of a tensor to compare it: for each dimension, a projection and the norm of each slice."""

    shape: tuple[int, ...]
    slices: list[np.ndarray]
    whole: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor) -> Digest:
        with no_autocast(), no_dispatch_modes():
            data = tensor.detach()
            data = (torch.view_as_real(data).sum(-1) if data.is_complex() else data).to_dense()
            shape = tuple(data.shape)
            if not data.numel():
                return cls(shape, [np.zeros((2, size)) for size in shape], np.zeros((2, 1)))
            *leading, last = (_pattern(size, dim) for dim, size in enumerate(shape or (1,)))
            of_rows = functools.reduce(np.multiply.outer, leading, np.ones((), np.float32)).reshape(-1)
            rows, columns = _sums(data.reshape(-1, len(last)), of_rows, last)
        rows[0] *= of_rows
        grid, slices = rows.reshape(2, *shape[:-1]), []
        for dim, pattern in enumerate(leading):
            slices.append(grid.swapaxes(1, dim + 1).reshape(2, len(pattern), -1).sum(2))
            slices[-1][0] /= pattern  # A slice's figures must not depend on its place.
        slices.append(columns)
        whole = rows.sum(1, keepdims=True)
        for figures in (*slices, whole):
            np.sqrt(figures[1], out=figures[1])
        return cls(shape, slices[: len(shape)], whole)


def _sums(matrix: Tensor, of_rows: np.ndarray, of_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the projection and the sum of squares of each row, and those of each column."""
    dtype, (height, width) = torch.promote_types(matrix.dtype, torch.float32), matrix.shape
    down, across = (torch.from_numpy(each).to(matrix.device, dtype) for each in (of_rows, of_columns))
    rows, columns, step = np.empty((2, height)), np.zeros((2, width)), max(_ELEMENTS_AT_ONCE // width, 1)
    for start in range(0, height, step):
        part, weights = (
            (matrix, down) if height <= step else (each[start : start + step] for each in (matrix, down))
        )
        part = part.to(dtype).nan_to_num(0.0, 0.0, 0.0).clamp_(-1e9, 1e9)
        figures = torch.cat([weights @ part, part @ across, part.square_().sum(1), part.sum(0)]).numpy(
            force=True
        )
        columns += figures[:width], figures[-width:]
        rows[:, start : start + step] = figures[width:-width].reshape(2, -1)
    return rows, columns


def _pattern(size: int, dim: int) -> np.ndarray:
    """Returns the weights of a projection along one dimension, which are all near 1 or -1."""
    period = _period(dim)
    return period[:size] if size <= _PERIOD else np.resize(period, size)


@functools.cache
def _period(dim: int) -> np.ndarray:
    wave = np.sin((np.arange(_PERIOD) + dim + 1.0) ** 2)
    return (wave / 2 + np.copysign(0.5, wave)).astype(np.float32)
