"""What the tuner needs of a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.training.tuning.course import Adviser

Item = TypeVar("Item")


class Ground(ABC):
    """With several ranks, all call each method together. The defaults are for one process."""

    can_run_again: bool  # Whether a failed batch can be, without stranding another rank.
    devices: list[torch.device]  # those that this process may use
    largest_batch = 0  # in elements, so far

    @abstractmethod
    def __init__(self, trainer: Any) -> None: ...

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why there is nothing to tune."""

    @abstractmethod
    def in_force(self) -> PlacementPlan | None:
        """None until the strategy has chosen."""

    @abstractmethod
    def can_run(self, plan: PlacementPlan) -> bool:
        """A checkpoint's plans may be for other devices."""

    @abstractmethod
    def study(self, batch: Any, batch_idx: int) -> Adviser | None:
        """The simulator for this model on the devices as they are now; None to be asked on a later batch."""

    @abstractmethod
    def move(self, plan: PlacementPlan) -> None: ...

    @abstractmethod
    def keep(self, plan: PlacementPlan) -> None:
        """The plan in force has won."""

    @abstractmethod
    def describe(self, plan: PlacementPlan) -> str:
        """On one line."""

    def stage_ms(self) -> list[float] | None:
        """Each pipeline stage's time in the last batch, without waits. None if it did one-off work."""
        return []

    def survives(self, fault: Exception) -> bool:
        """Whether training can go on without the tuner."""
        return True

    def from_all_ranks(self, read: Callable[[], Item]) -> list[Item]:
        return [read()]

    def decided_once(self, decide: Callable[[], Item]) -> Item:
        """Machines round differently, so only one may decide."""
        return decide()
