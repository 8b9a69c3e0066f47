"""How features meet. Each inherits what it offers, and asks the trainer for what it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Trial

Item = TypeVar("Item")


class HasSettings(ABC):
    """A callback or strategy whose arguments shape training. A fit resumed with others is another run."""

    @abstractmethod
    def _run_settings(self) -> Mapping[str, object]:
        """Returns its arguments. Checkpoints hold their hash, with these keys and dataclasses' names."""


class HasPlan:
    """A callback or strategy that runs steps under a plan. Steps under two plans are not comparable."""

    if TYPE_CHECKING:

        @property
        def plan(self) -> Any: ...

    @property
    def is_planning(self) -> bool:
        """Whether the current step is traced, checked or a trial, and so slower than usual."""
        return False


def features_with_plans(trainer: Any) -> list[HasPlan]:
    return [part for part in (*trainer.callbacks, trainer.strategy) if isinstance(part, HasPlan)]


@dataclass(frozen=True)
class MemoryLimits:
    """What the user asked of a memory policy, as a strategy's search needs it."""

    share: float | None  # of the activation peak. 0 is the minimum, and None is whatever fits.
    max_bytes: int | None  # of each device's whole peak
    is_fixed: bool  # The user gave a plan, which will not adapt to a placement.
    params: Mapping[str, object]  # as they are logged


@dataclass(frozen=True)
class StageFacts:
    """What a memory policy needs to know of one pipeline stage."""

    index: int
    is_ranks_last: bool
    in_flight: int  # the most micro-batches that its rank holds at once
    fixed_bytes: int  # that no plan shrinks, such as what is on its way between stages
    plain_step_bytes: int  # what the whole model saves for the whole batch


class StageMemoryPolicy(ABC):
    """A memory policy for one fit, as a `StepRunner` applies it to each of its stages."""

    @abstractmethod
    def begin(self, stage: StageFacts, dry_run: Any) -> AbstractContextManager[Any]:
        """Returns the context for one micro-batch's forward. It may first plan, through the `DryRun`."""

    @abstractmethod
    def finish(self, stage: int, step: Any) -> None:
        """Takes that context back. Backward needs none, as autograd holds all that a replay needs."""

    @abstractmethod
    def forget(self) -> None:
        """Drops the plans, because the model has been cut elsewhere."""

    @abstractmethod
    def news(self) -> tuple[dict[int, Any], bool]:
        """Returns the plans made since the last call, by stage, and whether there were dry runs."""

    @abstractmethod
    def log(self, plans: Mapping[int, Any]) -> None:
        """Logs the new plans of all ranks."""


class MemoryPolicy(HasPlan, ABC):
    """A callback that holds steps to a memory budget."""

    @property
    @abstractmethod
    def limits(self) -> MemoryLimits: ...

    @abstractmethod
    def for_stages(self, trainer: Any) -> StageMemoryPolicy: ...


def memory_policy(trainer: Any) -> MemoryPolicy | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, MemoryPolicy)), None)


class StepRunner:
    """A strategy that calls `training_step` and backward itself, with all ranks on the same batch."""

    def forward_pass(self, run: Callable[[], Item]) -> Item:
        """Each call of `training_step` goes through here, so that a step hook can surround it."""
        return run()

    def ranks_per_batch(self) -> int:
        """Returns how many neighbouring ranks work on each batch."""
        raise NotImplementedError

    def busy_ms(self) -> float | None:
        """Returns how long this rank computed in the last batch, without its waits for other ranks."""
        raise NotImplementedError


def ranks_share_batch(trainer: Any) -> bool:
    """True in a pipeline, and False where each rank has samples of its own."""
    return isinstance(trainer.strategy, StepRunner)


def ranks_per_batch(trainer: Any) -> int:
    return trainer.strategy.ranks_per_batch() if ranks_share_batch(trainer) else 1


class CandidateProposer(Protocol):
    """A simulator that suggests which placement the tuner should time next."""

    def learn(self, trials: Sequence[Trial]) -> None:
        """Corrects the simulator with this round's trials."""

    def predicted(self, plan: PlacementPlan) -> PlacementPlan:
        """Returns the plan with its time and peaks, as now predicted."""

    def propose(self, trials: Sequence[Trial]) -> PlacementPlan | None:
        """Returns the most promising placement that has not been tried, if any is worth a trial."""


class TunableStrategy(ABC):
    """What the tuner needs of a strategy, for one fit.

    With several ranks, all call each method together. The defaults are for one process.
    """

    can_run_again: bool  # whether a failed batch can be run again without stranding another rank
    devices: list[torch.device]  # those that this process may use
    largest_batch = 0  # in elements, so far

    @abstractmethod
    def unsupported_reason(self) -> str | None:
        """Returns why there is nothing to tune, or None."""

    @abstractmethod
    def current_plan(self) -> PlacementPlan | None:
        """Returns where the layers are now, or None until the strategy has chosen."""

    @abstractmethod
    def can_run(self, plan: PlacementPlan) -> bool:
        """Whether a plan suits this model and these devices. One from a checkpoint may not."""

    @abstractmethod
    def build_proposer(self, batch: Any, batch_idx: int) -> CandidateProposer | None:
        """Measures the step and the devices as they are now. None asks to try again on a later batch."""

    @abstractmethod
    def move(self, plan: PlacementPlan) -> None:
        """Moves the live model and its optimizer state, between steps."""

    @abstractmethod
    def keep(self, plan: PlacementPlan) -> None:
        """Makes the current plan, which has won, the strategy's own."""

    @abstractmethod
    def describe(self, plan: PlacementPlan) -> str:
        """Returns one line for the table of trials."""

    def stage_ms(self) -> list[float] | None:
        """Returns each pipeline stage's time in the last batch, without waits. None if it did extra work."""
        return []

    def survives(self, fault: Exception) -> bool:
        """Whether training can go on without the tuner after this fault."""
        return True

    def run_on_all_ranks(self, action: Callable[[], Item]) -> list[Item]:
        """Returns each rank's result."""
        return [action()]

    def run_on_rank_0(self, action: Callable[[], Item]) -> Item:
        """Returns rank 0's result on every rank. Machines round differently, so only one may decide."""
        return action()


class SupportsTuning(ABC):
    """A strategy that `PlacementTuner` can tune."""

    @abstractmethod
    def tunable(self) -> TunableStrategy: ...
