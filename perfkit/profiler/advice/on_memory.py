"""Advice that lowers the peak, or trades spare memory for time."""

from __future__ import annotations

import math
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from perfkit.core.storages import distinct_storages
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB, format_size
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.memory import bytes_by_device, state_tensors
from perfkit.memory.budget import as_argument
from perfkit.profiler.advice.facts import FitFacts
from perfkit.profiler.advice.limits import gain_of_capping, lowest_limit
from perfkit.profiler.advice.probes import has_fast_bf16
from perfkit.trainer.protocols import HasPlan, SupportsTuning, memory_policy, ranks_share_batch
from perfkit.trainer.remedies import Advice, narrowed_bytes, narrowing_advice

_LEAST_GAIN = 0.1  # of the peak
_ACTIVATIONS_IN_BF16 = 0.6  # of their size in float32. Norms and losses stay as they are.


def can_take_a_budget(trainer: Any) -> bool:
    """False under per-layer splits."""
    return isinstance(trainer.strategy, SupportsTuning) or not isinstance(trainer.strategy, HasPlan)


def memory_budget(facts: FitFacts) -> Advice | None:
    trace, trainer = facts.details.allocations, facts.trainer
    if (
        trace is None
        or memory_policy(trainer)
        or not can_take_a_budget(trainer)
        or ranks_share_batch(trainer)
    ):
        return None
    found, peak = lowest_limit(facts, trace), facts.figures["peak_mib"] * MIB
    if found is None or (gain := peak - found.peak_bytes) < _LEAST_GAIN * peak:
        return None
    unit = MIB if found.limit_bytes >= 100 * MIB else 1
    size = as_argument(math.ceil(found.limit_bytes / unit) * unit)
    note = f"Add it to the callbacks. It picks the fastest way to fit, such as {found.how}."
    return Advice(f'perfkit.MemoryBudget("{size}")', f"{format_size(gain)} of the peak", note)


def no_budget(facts: FitFacts) -> Advice | None:
    policy, device = memory_policy(facts.trainer), str(facts.details.device)
    if policy is None or policy.limits.share is None or policy.limits.max_bytes:
        return None
    if isinstance(plan := policy.plan, CheckpointPlan):
        name, more = "ActivationCheckpointing", plan.plain_activation_bytes - plan.activation_bytes
    elif plan and not any(each.added_ms for each in plan.savings if each.technique != "recompute"):
        name, more = "MemoryBudget", plan.plain_peak_bytes - plan.peak_bytes
    else:  # Of what a plan costs, only recompute is measured.
        return None
    peak = more + facts.figures.get("peak_mib", math.inf) * MIB
    if ranks_share_batch(facts.trainer) or peak > usable_bytes(device, free_bytes(device)):
        return None
    note = f"It recomputes only what does not fit, so the peak would rise by up to {format_size(more)}."
    return Advice(f"perfkit.{name}()", f"{facts.figures['recompute_ms']:,.1f} ms a step", note)


def narrow_frozen_weights(facts: FitFacts) -> Advice | None:
    details, precision = facts.details, str(facts.trainer.precision)
    if details.allocations is None or (precision == "32-true" and not has_fast_bf16(details.device)):
        return None
    activations = facts.figures["activation_mib"] * MIB
    if precision == "32-true":
        fewer = (1 - _ACTIVATIONS_IN_BF16) * activations
    else:
        fewer = _kept_for_float32_weights(facts)
    gain = gain_of_capping(details.allocations, str(details.device), max(0, activations - fewer))
    return narrowing_advice(precision, gain + narrowed_bytes(details.frozen))


def smaller_validation_batch(facts: FitFacts) -> Advice | None:
    trainer, figures = facts.trainer, facts.figures
    if not isinstance(loader := trainer.val_dataloaders, DataLoader) or (size := loader.batch_size or 1) == 1:
        return None
    state = bytes_by_device(distinct_storages(state_tensors(trainer.lightning_module, trainer.optimizers)))
    fixed = state.total() / MIB
    each = (figures["validation_peak_mib"] - fixed) / size
    if each <= 0:
        return None
    smaller = max(1, int((figures["peak_mib"] - fixed) / each))
    gain = f"{format_size((size - smaller) * each * MIB)} of validation's peak"
    return Advice(f"DataLoader(batch_size={smaller})", gain, "That is for the validation loader.")


def _kept_for_float32_weights(facts: FitFacts) -> float:
    """Returns what autocast keeps for backward only because the frozen weights are in float32."""
    modules, frozen = dict(facts.trainer.lightning_module.named_modules()), set(map(id, facts.details.frozen))
    kept, narrows_stream = 0.0, False
    for cost in facts.modules:
        weights = list(modules[cost.name].parameters(recurse=False))
        casts = narrowed_bytes(weight for weight in weights if id(weight) in frozen)
        if isinstance(modules[cost.name], nn.Embedding):
            # Its output is then in 16 bits, and so is what the norms keep. CUDA's autocast widens that again.
            narrows_stream |= bool(casts) and facts.details.device.type == "cpu"
        elif narrows_stream and weights and all(weight.ndim == 1 for weight in weights):
            kept += cost.kept_bytes / 2
        else:
            kept += min(cost.kept_bytes, casts * cost.calls)
    return kept
