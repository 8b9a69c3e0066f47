"""The size of sparse gradients, which goes with the batch and not with the embedding table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from perfkit.core.trees import tensors_in
from perfkit.memory.techniques.obstacles import most_accumulated_batches

_MARGIN = 1.1  # A batch may grow this much before it is traced again.


def _elements_in(batch: Any) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(batch)))


class SparseGradients:
    """Until a survey has seen one, a gradient counts as dense."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._most_elements = trainer, 0
        self._bytes_per_element: dict[int, float] = {}

    def learn(self, seen: Mapping[int, int], share: float, batch: Any) -> None:
        """`seen` has the bytes for each weight's id, from a run on that share of the batch."""
        elements = share * _elements_in(batch)
        self._bytes_per_element = {weight: nbytes / elements for weight, nbytes in seen.items()}
        self.note_batch(batch)

    def note_batch(self, batch: Any) -> None:
        if self._bytes_per_element:
            self._most_elements = max(self._most_elements, _elements_in(batch))

    def sizes(self) -> dict[int, int]:
        """Returns each one's bytes at the update. Those of several batches and ranks stand side by side."""
        batches = most_accumulated_batches(self._trainer) * self._trainer.world_size
        elements = _MARGIN * batches * self._most_elements
        return {weight: math.ceil(share * elements) for weight, share in self._bytes_per_element.items()}
