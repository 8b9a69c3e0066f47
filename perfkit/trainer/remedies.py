"""Advice, and the remedies for a lack of memory that this trainer's settings leave open."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.formats.sizes import format_size

_AUTOCAST_TYPES = {"bf16-mixed": "bfloat16", "16-mixed": "half"}
_WORTH_NAMING = 0.1  # of the weights and activations


@dataclass(frozen=True)
class Advice:
    """A line to add, and what it is predicted to gain."""

    line: str
    gain: str  # "12.0 ms a step"
    note: str = ""  # where the line goes, or what it costs

    def __str__(self) -> str:
        return f"`{self.line}` would save about {self.gain}. {self.note}".rstrip()


def frozen_matrices(model: nn.Module) -> list[Tensor]:
    """Returns the frozen float32 weights of two or more dimensions. Norms and biases need their precision."""
    return [
        weight
        for weight in model.parameters()
        if type(weight) is nn.Parameter
        and not weight.requires_grad
        and (weight.ndim > 1 and weight.dtype is torch.float32 and not weight.is_meta)
    ]


def narrowed_bytes(weights: Iterable[Tensor]) -> int:
    """Returns the size of float32 weights in 16 bits, which is also what storing them so saves."""
    return sum(weight.numel() * 2 for weight in weights)


def narrowing_advice(precision: str, gain_bytes: float) -> Advice | None:
    """Returns the advice to store the frozen weights in 16 bits, or None if the precision rules that out."""
    is_full = precision == "32-true"
    if not (kind := "bfloat16" if is_full else _AUTOCAST_TYPES.get(precision)):
        return None
    narrowed = f"p.data.{kind}() if p.ndim > 1 and not p.requires_grad else p.data"
    line = f"for p in model.parameters(): p.data = {narrowed}"
    also = ', and give the Trainer precision="bf16-mixed"' * is_full
    note = f"Run it once they are frozen{also}. It rounds those weights."
    return Advice(line, f"{format_size(gain_bytes)} of the peak", note)


def memory_remedies(trainer: Any, batch_size: int | None, activation_bytes: float) -> str:
    """Returns what would lower a peak that recompute cannot. `activation_bytes` may include the batch."""
    model, found = trainer.lightning_module, []
    frozen, weights = frozen_matrices(model), sum(p.numel() * p.element_size() for p in model.parameters())
    # Whatever is recomputed, autocast's copy of the largest frozen weight is in memory while it is used.
    sizes = [narrowed_bytes([weight]) for weight in frozen if trainer.precision in _AUTOCAST_TYPES]
    cast = min(max(sizes, default=0), activation_bytes)
    least = _WORTH_NAMING * (weights + activation_bytes)
    if (gain := narrowed_bytes(frozen) + cast) >= least:
        advice = narrowing_advice(trainer.precision, gain)
        caveat = "Leave out any that your code updates, such as a teacher's."  # No step has shown that yet.
        found.append(advice and replace(advice, note=f"{advice.note} {caveat}"))
    if batch_size and batch_size > 1 and activation_bytes - cast >= least:
        factor = next(n for n in range(2, batch_size + 1) if batch_size % n == 0)
        line, note = f"DataLoader(batch_size={batch_size // factor})", ""
        if model.automatic_optimization:
            steps = trainer.accumulate_grad_batches * factor
            note = f"Make up for the smaller batch with Trainer(accumulate_grad_batches={steps})."
        found.append(
            Advice(line, f"{format_size((activation_bytes - cast) * (1 - 1 / factor))} of the peak", note)
        )
    return " ".join(str(advice) for advice in found if advice)
