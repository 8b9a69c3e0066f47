"""When the weights' gradients take memory during a step."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from perfkit.measure.capacity import StaticMemory
from perfkit.measure.memory import AllocationTrace


@dataclass(frozen=True)
class GradientLifetime:
    """One of four ways.

    always: counted as allocated throughout, as they are under accumulation. kept: last step's stay until
    backward begins. released: they go before forward. stepped: each goes soon after it is whole.
    """

    kind: Literal["always", "kept", "released", "stepped"] = "always"
    trainable: Counter[str] = field(default_factory=Counter)  # the bytes of all gradients
    waiting: Counter[str] = field(default_factory=Counter)  # if stepped: those that wait, with the workspace

    def beside_the_step(self, costs: StaticMemory) -> StaticMemory:
        """Returns the costs without the gradients that `levels` counts."""
        if self.kind == "always":
            return costs
        at_the_update = self.waiting if self.kind == "stepped" else self.trainable + costs.optimizer_workspace
        return dataclasses.replace(
            costs, gradients=costs.gradients - self.trainable, optimizer_workspace=at_the_update
        )

    def levels(self, device: str, accumulated: np.ndarray, in_backward: np.ndarray) -> np.ndarray:
        """Returns the gradients' bytes at each moment, given those that backward has accumulated by then."""
        if self.kind == "stepped":
            return in_backward * self.waiting[device]
        if self.kind == "kept":
            return np.where(in_backward, accumulated, accumulated.max(initial=0))
        return accumulated * (self.kind == "released")

    def peaks(self, allocations: AllocationTrace) -> dict[str, int]:
        """Returns each device's measured peak of activations, with the gradients as they would be held."""
        in_backward = np.arange(allocations.timeline.length) >= allocations.backward_start
        peaks = {}
        for device in allocations.devices:
            gradients = self.levels(device, accumulated_bytes(allocations, device), in_backward)
            levels = allocations.activation_levels(device, allocations.activations) + gradients
            peaks[device] = int(levels.max(initial=0))
        return peaks


def accumulated_bytes(allocations: AllocationTrace, device: str) -> np.ndarray:
    return allocations.timeline.levels(span for where, span in allocations.gradients if where == device)
