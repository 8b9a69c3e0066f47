"""What advice is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from perfkit.formats.step_profile import ModuleCost
from perfkit.measure.memory import AllocationTrace

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class BackwardNode(NamedTuple):
    """A node of a step's autograd graph."""

    name: str  # "AddmmBackward0"
    module: str  # its path
    kept_bytes: int
    sources: list[int]  # the places of the nodes that made its op's inputs


@dataclass
class StepOutline:
    """One sampled step's autograd graph, in forward's order, and the shape of each module's input."""

    nodes: list[BackwardNode] = field(default_factory=list)
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class StepDetails:
    """What this rank saw of the steps, beyond their metrics."""

    device: torch.device
    outline: StepOutline = field(default_factory=StepOutline)
    allocations: AllocationTrace | None = None  # of the fullest sampled step
    frozen: Sequence[torch.Tensor] = ()  # the matrices in float32 that nothing changed in the fit
    busy_cores: float = 1.0  # this process's CPU time over the wall time
    rows: int = 0  # of the fullest sampled batch, if they are evident

    @property
    def gradient_bytes(self) -> int:
        """Of the gradients that the sampled step made on the first device."""
        made = self.allocations.gradients if self.allocations else ()
        return sum(nbytes for device, (*_, nbytes) in made if device == str(self.device))


@dataclass(frozen=True)
class FitFacts:
    """A finished fit: its trainer, and what was measured."""

    trainer: Trainer
    figures: Mapping[str, float]  # the `summary/*` metrics, without that prefix
    parts: Mapping[str, float]  # each part's mean milliseconds
    modules: Sequence[ModuleCost]
    details: StepDetails
    validations: int  # without the sanity check
    sanity_check_s: float

    @property
    def step_ms(self) -> float:
        return sum(self.parts.values())
