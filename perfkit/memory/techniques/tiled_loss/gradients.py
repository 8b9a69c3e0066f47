"""The gradients of a projection's operands, added up over the tiles of its output's gradient."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from perfkit.memory.techniques.tiled_loss.rows import ProjectedRows

_WEIGHT_PARTS = 32


class OperandGradients:
    """Those of the input, the weight and the bias. One that is not needed is None."""

    def __init__(self, rows: ProjectedRows) -> None:
        self._hidden, self._weight = hidden, weight = rows.hidden, rows.weight
        self._wide = wide = torch.promote_types(rows.weight_dtype, torch.float32)  # for sums over many tiles
        self.found = [
            torch.zeros_like(hidden, memory_format=torch.contiguous_format) if rows.needs[0] else None,
            torch.zeros_like(weight, dtype=wide) if rows.needs[1] else None,
            weight.new_zeros(rows.width, dtype=wide) if rows.needs[2] else None,
        ]

    def add(self, place: slice | Tensor, tile: Tensor) -> None:
        """Takes the gradient of those rows of the output."""
        (of_hidden, of_weight, of_bias), hidden = self.found, self._hidden[place]
        if of_hidden is not None:
            of_hidden[place] = tile @ self._weight
        if of_weight is not None and tile.dtype is self._wide:
            of_weight.addmm_(tile.t(), hidden)
        elif of_weight is not None:
            part = math.ceil(len(of_weight) / _WEIGHT_PARTS)
            for total, columns in zip(of_weight.split(part), tile.split(part, 1), strict=True):
                total += columns.t() @ hidden
        if of_bias is not None:
            of_bias += tile.sum(0, dtype=self._wide)
