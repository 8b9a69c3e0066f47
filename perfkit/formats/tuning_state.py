"""How far `PlacementTuner` has come. It is stored in Lightning's checkpoints."""

from __future__ import annotations

import statistics
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from perfkit.formats.files import Document, Record
from perfkit.formats.placement_plan import PlacementPlan

Role = Literal["start", "candidate", "recheck"]
Failure = Literal["out of memory", "mixed devices"]


class Trial(Record):
    """A few training steps under one placement."""

    role: Role
    plan: PlacementPlan  # Its `predicted_ms` is from before the trial.
    step_ms: list[PositiveFloat] = Field(default_factory=list)
    stage_ms: list[NonNegativeFloat] = Field(default_factory=list)  # in a pipeline, without waits
    failure: Failure | None = None

    @property
    def ms(self) -> float:
        return statistics.median(self.step_ms) if self.step_ms and not self.failure else float("inf")


class TrialRow(Record):
    """What is remembered of a trial when its round is over."""

    round: PositiveInt
    batch: NonNegativeInt
    role: Role
    placement: str
    predicted_ms: NonNegativeFloat | None
    measured_ms: PositiveFloat | None
    result: str


class TuningState(Document):
    """The tuner's progress: the winner so far, this round's trials, and the usual step time."""

    format: str = "perfkit.tuning-state"
    version: int = 1
    plan: PlacementPlan  # the last round's winner, or what the first round began with
    round: PositiveInt = 1
    trials: list[Trial] = Field(default_factory=list)  # this round's finished ones
    running: Trial | None = None  # None between rounds
    batch_elements: NonNegativeInt = 0  # Times are scaled to a batch of this size.
    usual_ms: PositiveFloat | None = None  # what drift is measured from
    noise: NonNegativeFloat = 0.0  # the deviation of a step's logarithm
    patience: PositiveInt = 2  # windows of steps that must drift before the next round
    rows: list[TrialRow] = Field(default_factory=list)
