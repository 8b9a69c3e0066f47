"""The techniques that hold a step's whole peak under a limit, and what they are expected to save and cost."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.files import Document, Record
from perfkit.formats.sizes import format_size

Technique = Literal[
    "release_gradients",
    "tiled_loss",
    "step_in_backward",
    "microbatches",
    "recompute",
    "shard_optimizer",
    "offload",
]
Exactness = Literal["bit-identical", "rounding", "other draws"]
GRADES: tuple[Exactness, ...] = ("bit-identical", "rounding", "other draws")


class TiledLoss(Record):
    """Which matrix products make the logits, and how much of the loss runs a tile at a time."""

    projections: list[tuple[str, PositiveInt, PositiveInt]]  # a function, its output's width and its input's
    includes_projection: bool  # so that not even one copy of the logits exists
    rounds: bool  # Some sum is taken in another order.
    tiles: PositiveInt = 16
    fused: bool = False  # The loss is one cross-entropy, and takes its gradients in forward.


class Mix(Record):
    """Every technique in use, but for recompute and the offload of activations, which go value by value."""

    release_gradients: bool = False
    tiled_loss: TiledLoss | None = None
    step_in_backward: bool = False
    microbatch_rows: PositiveInt | None = None  # the most samples in one
    other_draws: bool = False  # Micro-batches draw other dropout masks than the whole batch would.
    shard_optimizer: bool = False
    offload: bool = False  # The optimizer's state waits in host memory.

    @property
    def techniques(self) -> list[Technique]:
        used: dict[Technique, object] = {
            "release_gradients": self.release_gradients,
            "tiled_loss": self.tiled_loss,
            "step_in_backward": self.step_in_backward,
            "microbatches": self.microbatch_rows,
            "shard_optimizer": self.shard_optimizer,
            "offload": self.offload,
        }
        return [name for name, setting in used.items() if setting]

    @property
    def exactness(self) -> Exactness:
        rounds = self.microbatch_rows or (self.tiled_loss and self.tiled_loss.rounds)
        return "other draws" if self.other_draws else "rounding" if rounds else "bit-identical"


def techniques_of(plan: CheckpointPlan) -> list[Technique]:
    used: dict[Technique, object] = {
        "offload": plan.offloaded,
        "recompute": plan.recompute or plan.compiler_budget is not None,
    }
    return [name for name, setting in used.items() if setting]


class Saving(Record):
    """What a technique adds to those listed before it."""

    technique: Technique
    saved_bytes: int  # below 0 if it pays only together with a later one
    added_ms: NonNegativeFloat


class BudgetPoint(Record):
    """One point of the curve of the whole peak against time."""

    peak_bytes: NonNegativeInt
    added_ms: NonNegativeFloat
    techniques: list[Technique]
    exactness: Exactness


class MemoryPlan(Document):
    """How a step runs under `MemoryBudget`. Its figures are predictions, for the fullest device."""

    format: str = "perfkit.memory-plan"
    version: int = 1
    model: str
    limit_bytes: NonNegativeInt | None  # None for "min"
    peak_bytes: NonNegativeInt
    plain_parts: dict[str, NonNegativeInt]  # of plain training's peak
    plain_step_ms: NonNegativeFloat  # forward and backward
    mix: Mix
    savings: list[Saving] = Field(default_factory=list)
    curve: list[BudgetPoint] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    # Of one micro-batch, if there are several. Its bytes include the gradients that come and go in a step.
    checkpointing: CheckpointPlan

    @property
    def techniques(self) -> list[str]:
        """The names of the techniques in use."""
        return [*dict.fromkeys((*self.mix.techniques, *techniques_of(self.checkpointing)))]

    @property
    def exactness(self) -> Exactness:
        """How close the results are to plain training's."""
        is_fused_otherwise = self.checkpointing.compiler_budget is not None
        return max(self.mix.exactness, GRADES[is_fused_otherwise], key=GRADES.index)

    @property
    def plain_peak_bytes(self) -> int:
        return sum(self.plain_parts.values())

    @property
    def share(self) -> float:
        """The whole peak, as a share of plain training's."""
        return self.peak_bytes / self.plain_peak_bytes if self.plain_peak_bytes else 1.0

    @property
    def added_ms(self) -> float:
        return sum(saving.added_ms for saving in self.savings)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in self.plain_parts.items())
        limit = "" if self.limit_bytes is None else f", under a limit of {format_size(self.limit_bytes)}"
        lines = [
            f"Memory plan for {self.model}",
            f"  whole peak: {format_size(self.peak_bytes)}, {self.share:.2f} of plain{limit}",
            f"  plain peak: {format_size(self.plain_peak_bytes)} ({parts})",
            f"  added time: {self.added_ms:.1f} ms on a step of {self.plain_step_ms:.1f} ms",
            f"  results: {self.exactness}",
        ]
        for saving in self.savings:
            change = (
                f"{'saves' if saving.saved_bytes >= 0 else 'adds'} {format_size(abs(saving.saved_bytes))}"
            )
            lines.append(f"  {saving.technique}: {change}, for {saving.added_ms:.1f} ms")
        lines += [] if self.savings else ["  The step fits as it is."]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])
