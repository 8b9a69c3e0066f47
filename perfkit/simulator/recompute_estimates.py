"""Quick estimates of what recompute saves and costs, for searches that score thousands of placements.

The exact figures come from `recompute/planning/kernels.py`. They need a traced step and a search of their
own, which would be too slow to run for each placement.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

Bytes = TypeVar("Bytes", covariant=True)  # one figure, or an array of them


class RecomputeEstimate(Protocol[Bytes]):
    """Predicts the activation memory that a checkpointing budget leaves, and the time that it adds."""

    def at_share(self, share: float) -> tuple[Bytes, float]:
        """Returns `(kept_bytes, added_ms)` when at most `share` of the plain activations may be kept."""


@dataclass(frozen=True)
class FlatEstimate(RecomputeEstimate[np.ndarray]):
    """Assumes that the budget is met exactly, in no added time. It scores many placements at once."""

    activation_bytes: np.ndarray  # placement x device, without recompute

    def at_share(self, share: float) -> tuple[np.ndarray, float]:
        # As in ActivationCheckpointing, the share is of the largest device's peak, and limits every device.
        limit = (self.activation_bytes.max(axis=1, keepdims=True) * share).astype(np.int64)
        return np.minimum(self.activation_bytes, limit), 0.0


@dataclass(frozen=True)
class GreedyEstimate(RecomputeEstimate[int]):
    """Drops the values that take the least time for each byte freed, until the budget is met."""

    activation_bytes: int  # without recompute
    droppable: Sequence[tuple[int, float]]  # each value's bytes, and the milliseconds to recompute it

    def at_share(self, share: float) -> tuple[int, float]:
        freed, added_ms = 0, 0.0
        for nbytes, ms in sorted(self.droppable, key=lambda value: value[1] / value[0]):
            if freed >= self.activation_bytes * (1 - share):
                break
            freed, added_ms = freed + nbytes, added_ms + ms
        return max(0, self.activation_bytes - freed), added_ms
