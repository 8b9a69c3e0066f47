"""What StepProfiler found in one fit: its summary, each module's costs, and what to do about them."""

from __future__ import annotations

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from perfkit.formats.files import Document, Record


class ModuleCost(Record):
    """One module's own part of a step, without its children's, so that the rows add up."""

    name: str  # "" is the code outside any module, such as the loss
    kind: str  # its class
    calls: NonNegativeInt = 0
    forward_ms: NonNegativeFloat = 0.0
    backward_ms: NonNegativeFloat = 0.0  # without recompute
    recompute_ms: NonNegativeFloat = 0.0
    kept_bytes: NonNegativeInt = 0  # for backward, weights left out

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms + self.recompute_ms


class Finding(Record):
    """Something that the profiler noticed, with any advice that applies."""

    topic: str
    text: str  # carries the figure
    advice: str = ""  # the line to add and its gain, or else where to look

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".rstrip()


class Holder(Record):
    """Something that holds memory, and how much."""

    what: str
    nbytes: NonNegativeInt


class OutOfMemory(Record):
    """What was in memory when a step ran out of it."""

    error: str
    module: str | None = None  # the one that was running
    held: dict[str, list[Holder]]  # by device, largest first; they add up
    largest: list[Holder] = Field(default_factory=list)  # single modules and tensors among those


class StepProfile(Document):
    """The stored report of `StepProfiler` for one fit, or for the stages that it saw without one."""

    format: str = "perfkit.step-profile"
    version: int = 1
    model: str
    summary: dict[str, float] = Field(default_factory=dict)  # the `summary/*` metrics
    sampled_steps: NonNegativeInt = 0  # how many the modules' medians rest on
    modules: list[ModuleCost] = Field(default_factory=list)  # those that ran, in the model's order
    findings: list[Finding] = Field(default_factory=list)  # the most important first
    out_of_memory: OutOfMemory | None = None
