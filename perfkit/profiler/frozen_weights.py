"""Finds the weights that are frozen for a whole fit, and so could be stored in 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from perfkit.trainer.remedies import frozen_matrices

_SAMPLED = 32


class FrozenWeights:
    """Notes a few elements of each frozen weight, since a teacher's are frozen too, yet change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._samples = {id(weight): _sample(weight) for weight in frozen_matrices(model)}

    def unchanged(self) -> list[Tensor]:
        """Returns the frozen matrices, or none if any was thawed, frozen or written since the start."""
        weights = frozen_matrices(self._model)
        if self._samples.keys() != set(map(id, weights)):
            return []
        return weights if all(_sample(weight) == self._samples[id(weight)] for weight in weights) else []


def _sample(weight: Tensor) -> list[float]:
    if weight.layout is not torch.strided or not weight.numel() or not weight.untyped_storage().nbytes():
        return []
    return weight.detach()[(0,) * (weight.ndim - 1)][:_SAMPLED].tolist()
