"""What a step holds besides its activations, as the techniques in use make it."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from perfkit.measure.capacity import StaticMemory
from perfkit.measure.memory import AllocationTrace
from perfkit.recompute.planning.problem import HostLink


@dataclass(frozen=True)
class GradientLifetime:
    """One of four ways.

    always: counted as allocated throughout, as they are under accumulation. kept: last step's stay until
    backward begins. released: they go before forward. stepped: each goes soon after it is whole.
    """

    kind: Literal["always", "kept", "released", "stepped"] = "always"
    trainable: Counter[str] = field(default_factory=Counter)  # the bytes of all gradients
    waiting: Counter[str] = field(default_factory=Counter)  # if stepped: those that wait, with the workspace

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


@dataclass(frozen=True)
class Holdings:
    """The default is what recompute alone assumes."""

    gradients: GradientLifetime = field(default_factory=GradientLifetime)
    beside: Counter[str] = field(default_factory=Counter)  # throughout the step
    state_share: float = 1.0  # of the optimizer's state that stays on the device
    update_bytes: Counter[str] | None = None  # of an update in buckets, in place of the optimizer's own
    link: HostLink | None = None  # over which activations may be offloaded
    returns_early: bool = False  # Tiled logits that the step returns are computed before their weight moves.

    def of(self, costs: StaticMemory) -> StaticMemory:
        """Returns the costs that last the whole step, without the gradients that come and go in it."""
        gradients = self.gradients
        comes_and_goes = Counter() if gradients.kind == "always" else gradients.trainable
        workspace = costs.optimizer_workspace if self.update_bytes is None else self.update_bytes
        return dataclasses.replace(
            costs,
            gradients=costs.gradients - comes_and_goes,
            optimizer_state=Counter(
                {d: math.ceil(n * self.state_share) for d, n in costs.optimizer_state.items()}
            ),
            optimizer_workspace=gradients.waiting
            if gradients.kind == "stepped"
            else comes_and_goes + workspace,
            others=costs.others + self.beside,
        )


def accumulated_bytes(allocations: AllocationTrace, device: str) -> np.ndarray:
    return allocations.timeline.levels(span for where, span in allocations.gradients if where == device)
