"""Which advice answers which finding. To add a piece, write its function and give it a row here."""

from __future__ import annotations

from collections.abc import Callable

from perfkit.formats.step_profile import Finding
from perfkit.profiler.advice import on_memory, on_schedules, on_speed
from perfkit.profiler.advice.facts import FitFacts
from perfkit.trainer.remedies import Advice

# A function returns None where its line is there already, cannot work, or would gain little.
CATALOGUE: list[tuple[str, Callable[[FitFacts], Advice | None]]] = [
    ("data", on_speed.more_workers),
    ("transfer", on_speed.pinned_memory),
    ("optimizer", on_speed.fused_optimizer),
    ("compute", on_speed.mixed_precision),
    ("recompute", on_memory.no_budget),
    ("activations", on_memory.memory_budget),
    ("gradients", on_memory.memory_budget),
    ("frozen", on_memory.narrow_frozen_weights),
    ("validation_memory", on_memory.smaller_validation_batch),
    ("validation", on_schedules.fewer_validations),
    ("saving", on_schedules.fewer_checkpoints),
]


def with_advice(finding: Finding, facts: FitFacts) -> Finding:
    """Returns the finding with the advice that applies to this fit, if any does."""
    found = [advise(facts) for topic, advise in CATALOGUE if topic == finding.topic]
    advice = " ".join(str(each) for each in found if each)
    return finding.model_copy(update={"advice": advice}) if advice else finding
