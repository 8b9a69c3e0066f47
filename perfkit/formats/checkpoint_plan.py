"""Which of a step's values are recomputed, and what that is expected to cost."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from perfkit.formats.files import Document, Record
from perfkit.formats.limits import MAX_OPS
from perfkit.formats.sizes import format_size

OpKey = tuple[str, str, int]  # module path, op name, occurrence in the step
_KEY = re.compile(r"(.*):([\w.]+)#(\d{1,9})(?:\.(\d{1,3}))?", re.DOTALL)


def value_key(op: OpKey, output: int) -> str:
    module, name, occurrence = op
    return f"{module}:{name}#{occurrence}" + (f".{output}" if output else "")


def split_key(key: str) -> tuple[OpKey, int]:
    match = _KEY.fullmatch(key.strip())
    if not match:
        raise ValueError("a value is named MODULE:OP#OCCURRENCE, such as layer1.0.bn1:native_batch_norm#0")
    return (match[1], match[2].lower(), int(match[3])), int(match[4] or 0)


ValueKey = Annotated[str, AfterValidator(lambda key: value_key(*split_key(key)))]
# "once": it stays from its first replay on. "on demand": it stays only once backward itself has read it.
Hold = Annotated[Literal["once", "on demand"], BeforeValidator(lambda hold: str(hold).strip().lower())]
Drops = Mapping[str, Hold | Literal["offloaded"]]  # every value that a step does not keep on its device


class TradeOff(Record):
    """One point of the curve of memory against time."""

    activation_bytes: NonNegativeInt
    recompute_ms: NonNegativeFloat


class CheckpointPlan(Document):
    """The values that a step recomputes instead of keeping, with the predicted memory and time."""

    format: str = "perfkit.checkpoint-plan"
    version: int = 1
    model: str
    parameter_count: NonNegativeInt
    input_shapes: list[list[NonNegativeInt]]
    plain_activation_bytes: NonNegativeInt
    plain_step_ms: NonNegativeFloat  # forward and backward
    activation_bytes: NonNegativeInt  # predicted
    recompute_ms: NonNegativeFloat  # predicted
    curve: list[TradeOff] = Field(default_factory=list)
    # Predicted activation bytes from the start of forward to the end of backward.
    plain_profile: list[NonNegativeInt] = Field(default_factory=list)
    profile: list[NonNegativeInt] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    # The share of each compiled region's activations that torch.compile may keep.
    compiler_budget: Annotated[float, Field(ge=0, le=1)] | None = None
    recompute: dict[ValueKey, Hold] = Field(max_length=MAX_OPS)
    # These wait in host memory. The copies take `offload_ms`, beside `recompute_ms`.
    offloaded: list[ValueKey] = Field(default_factory=list, max_length=MAX_OPS)
    offloaded_bytes: NonNegativeInt = 0
    offload_ms: NonNegativeFloat = 0.0

    @property
    def drops(self) -> Drops:
        return {**self.recompute, **dict.fromkeys(self.offloaded, "offloaded")}

    def dropping(self, drops: Drops) -> CheckpointPlan:
        """Returns a copy that drops these values in place of its own."""
        recompute = {key: how for key, how in drops.items() if how != "offloaded"}
        offloaded = [key for key in drops if key not in recompute]
        return self.model_copy(update={"recompute": recompute, "offloaded": offloaded})

    @property
    def share(self) -> float:
        """The predicted activation peak, as a share of plain training's."""
        return self.activation_bytes / self.plain_activation_bytes if self.plain_activation_bytes else 1.0

    def __str__(self) -> str:
        ops = Counter(split_key(key)[0][1] for key in self.recompute)
        recomputed = ", ".join(f"{count} {name}" for name, count in ops.most_common()) or "nothing"
        lines = [
            f"Checkpoint plan for {self.model}, inputs {self.input_shapes}",
            f"  activation peak: {format_size(self.activation_bytes)}, {self.share:.2f} of plain "
            f"({format_size(self.plain_activation_bytes)})",
            f"  added time: {self.recompute_ms:.1f} ms on a step of {self.plain_step_ms:.1f} ms",
            f"  recomputes: {recomputed}",
        ]
        if self.offloaded:
            lines.append(
                f"  offloads: {format_size(self.offloaded_bytes)}, for {self.offload_ms:.1f} ms more"
            )
        if self.compiler_budget is not None:
            lines.append(f"  compiled code: activation_memory_budget={self.compiler_budget:g}")
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])
