"""Advice that lowers the peak, or trades spare memory for time."""

from __future__ import annotations

import itertools
import math

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from perfkit.core.storages import distinct_storages
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB, format_size
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.memory import AllocationTrace, bytes_by_device, state_tensors
from perfkit.profiler.advice.facts import FitFacts
from perfkit.profiler.advice.least_budget import safe_share
from perfkit.profiler.advice.probes import has_fast_bf16
from perfkit.trainer.protocols import HasPlan, SupportsTuning, memory_policy, ranks_share_batch
from perfkit.trainer.remedies import Advice, narrowed_bytes, narrowing_advice

_BUDGETS = (0.5, 0.6, 0.7)
_LEAST_GAIN = 0.1  # of the peak
_ACTIVATIONS_IN_BF16 = 0.6  # of their size in float32. Norms and losses stay as they are.


def checkpointing(facts: FitFacts) -> Advice | None:
    trace, device, strategy = facts.details.allocations, str(facts.details.device), facts.trainer.strategy
    splits_layers = isinstance(strategy, HasPlan) and not isinstance(strategy, SupportsTuning)
    if trace is None or memory_policy(facts.trainer) or splits_layers or ranks_share_batch(facts.trainer):
        return None
    least = safe_share(facts.trainer.lightning_module, facts.details.outline, trace, device)
    if (budget := next((each for each in _BUDGETS if each >= least), None)) is None:
        return None
    gain = _gain_of_capping(trace, device, budget * facts.figures["activation_mib"] * MIB)
    if gain < _LEAST_GAIN * facts.figures["peak_mib"] * MIB:
        return None
    note = "Add it to the callbacks. It recomputes them in backward, with the same results."
    return Advice(
        f"perfkit.ActivationCheckpointing(budget={budget})", f"{format_size(gain)} of the peak", note
    )


def no_budget(facts: FitFacts) -> Advice | None:
    policy, device = memory_policy(facts.trainer), str(facts.details.device)
    if policy is None or not isinstance(plan := policy.plan, CheckpointPlan):
        return None
    more = plan.plain_activation_bytes - plan.activation_bytes
    has_room = more + facts.figures.get("peak_mib", math.inf) * MIB <= usable_bytes(
        device, free_bytes(device)
    )
    if (
        policy.limits.share is None
        or policy.limits.max_bytes
        or ranks_share_batch(facts.trainer)
        or not has_room
    ):
        return None
    note = f"It recomputes only what does not fit, so the peak would rise by up to {format_size(more)}."
    return Advice(
        "perfkit.ActivationCheckpointing()", f"{facts.figures['recompute_ms']:,.1f} ms a step", note
    )


def narrow_frozen_weights(facts: FitFacts) -> Advice | None:
    details, precision = facts.details, str(facts.trainer.precision)
    if details.allocations is None or (precision == "32-true" and not has_fast_bf16(details.device)):
        return None
    activations = facts.figures["activation_mib"] * MIB
    if precision == "32-true":
        fewer = (1 - _ACTIVATIONS_IN_BF16) * activations
    else:
        fewer = _kept_for_float32_weights(facts)
    gain = _gain_of_capping(details.allocations, str(details.device), max(0, activations - fewer))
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


def _gain_of_capping(trace: AllocationTrace, device: str, most_bytes: float) -> float:
    """Returns how far the step's peak would fall if its activations never exceeded `most_bytes`."""
    allocated = ((b.born, b.freed, b.nbytes) for b in trace.timeline.blocks if b.device == device)
    released = ((start, end, -n) for where, (start, end, n) in trace.released if where == device)
    levels = trace.timeline.levels(itertools.chain(allocated, released))
    excess = np.maximum(0, trace.activation_levels(device, trace.activations) - most_bytes)
    return float(levels.max() - (levels - excess).max())
