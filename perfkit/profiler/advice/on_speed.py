"""Advice that shortens the step."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from perfkit.core.optimizers import weights_of
from perfkit.formats.step_profile import ModuleCost
from perfkit.profiler.advice import probes
from perfkit.profiler.advice.facts import FitFacts, StepOutline
from perfkit.trainer.packages import from_each_package
from perfkit.trainer.remedies import Advice

_LEAST_GAIN = 0.08  # of the step
_LEAST_GAIN_OF_BF16 = 0.3  # A smaller one may be lost in the casts between the layers.
_LEAST_PROBED_MS = 5.0  # Less than this in a step is mostly Python's time, which stand-ins do not show.
_MOST_PROBING_S, _LONGEST_CALL_MS = 2.0, 100.0
_LEAST_IN_LAYERS = 0.6  # of forward and backward. What autocast does between the layers is not predicted.
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "ScaledDotProduct")


def more_workers(facts: FitFacts) -> Advice | None:
    trainer, loader, step_ms = facts.trainer, facts.trainer.train_dataloader, facts.step_ms
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None  # Each worker would give all of an iterable's samples.
    suggested = from_each_package("utilities", "suggested_max_num_workers")[0]
    cores = suggested(trainer.world_size // trainer.num_nodes) + 1  # It sets one aside for this process.
    rest_ms = step_ms - facts.parts["data"]
    # Workers that cannot keep up set the pace, each with one batch in that many steps.
    load_ms = step_ms * loader.num_workers or facts.parts["data"]
    cpu_ms = step_ms * (facts.details.busy_cores + loader.num_workers)
    workers = min(cores, math.ceil(1.2 * load_ms / max(rest_ms, 1e-3)))
    if workers <= loader.num_workers:
        return None
    line = f"DataLoader(num_workers={workers}, persistent_workers=True)"
    return _if_worth_it(facts, line, step_ms - max(rest_ms, load_ms / workers, cpu_ms / cores))


def pinned_memory(facts: FitFacts) -> Advice | None:
    loader, device = facts.trainer.train_dataloader, facts.details.device
    if (
        device.type != "cuda"
        or not isinstance(loader, DataLoader)
        or loader.pin_memory
        or not loader.num_workers
    ):
        return None  # Without workers, pinning is one more copy within the step.
    gain_ms = facts.parts["transfer"] * (1 - probes.pinned_copy(device))
    return _if_worth_it(facts, "DataLoader(pin_memory=True)", gain_ms)


def fused_optimizer(facts: FitFacts) -> Advice | None:
    trainer: Any = facts.trainer
    if len(trainer.optimizers) != 1 or facts.parts["optimizer"] < _LEAST_PROBED_MS:
        return None
    (optimizer,), clips = trainer.optimizers, bool(trainer.gradient_clip_val)
    kind, weights = type(optimizer), weights_of(optimizer)
    can_fuse = kind.__module__.startswith("torch.optim.") and "fused" in optimizer.defaults
    is_sparse = any(getattr(module, "sparse", False) is True for module in trainer.lightning_module.modules())
    if not can_fuse or optimizer.defaults["fused"] or is_sparse or any(w.is_complex() for w in weights):
        return None
    if clips and trainer.precision.endswith("-mixed"):  # Lightning refuses to clip for a fused optimizer.
        return None
    gain_ms = facts.parts["optimizer"] * (1 - probes.fused_step(optimizer, facts.details.device, clips))
    line = (
        f"torch.optim.{kind.__name__}(fused=True{', foreach=None' * bool(optimizer.defaults.get('foreach'))})"
    )
    return _if_worth_it(facts, line, gain_ms, "Its results differ by rounding.")


def mixed_precision(facts: FitFacts) -> Advice | None:
    computing_ms, details = facts.parts["forward"] + facts.parts["backward"], facts.details
    total_ms = sum(cost.ms for cost in facts.modules)
    if facts.trainer.precision != "32-true" or min(computing_ms, total_ms) < 4 * _LEAST_PROBED_MS:
        return None
    if not probes.has_fast_bf16(details.device):
        return None
    modules = dict(facts.trainer.lightning_module.named_modules())
    narrow, alike = _modules_with_narrow_inputs(details.outline), defaultdict[Any, list[ModuleCost]](list)
    for cost in facts.modules:
        own = [(w.shape, w.requires_grad) for w in modules[cost.name].parameters(recurse=False)]
        is_leaf = next(modules[cost.name].children(), None) is None
        if is_leaf and cost.calls and (shape := details.outline.input_shapes.get(cost.name)):
            alike[shape, cost.name in narrow, cost.kind, *own].append(cost)
    groups = sorted(alike.items(), key=lambda item: -sum(cost.ms for cost in item[1]))
    layers_ms = sum(cost.ms for _, costs in groups for cost in costs)
    if layers_ms < _LEAST_IN_LAYERS * total_ms:
        return None
    probed_ms, saved_ms, deadline = 0.0, 0.0, time.monotonic() + _MOST_PROBING_S
    for (shape, is_narrow, *_), costs in groups:
        if probed_ms > 0.95 * layers_ms or time.monotonic() > deadline:
            break
        rows = math.ceil(shape[0] * min(1, _LONGEST_CALL_MS * costs[0].calls / max(costs[0].ms, 1e-6)))
        probed = (max(rows, min(2, shape[0])), *shape[1:]) if len(shape) > 1 else shape
        ratio = probes.layer_in_bf16(modules[costs[0].name], probed, is_narrow, details.device)
        ms = sum(cost.ms for cost in costs)
        probed_ms, saved_ms = probed_ms + ms, saved_ms + ms * (1 - ratio)
    gain_ms = computing_ms * layers_ms / total_ms * saved_ms / probed_ms
    if gain_ms < _LEAST_GAIN_OF_BF16 * facts.step_ms:
        return None
    return _if_worth_it(facts, 'Trainer(precision="bf16-mixed")', gain_ms, "It computes with fewer digits.")


def _modules_with_narrow_inputs(outline: StepOutline) -> set[str]:
    """Follows autocast through the graph: a product's result has 16 bits, and so has what only those make."""
    results: list[bool] = []
    inputs: dict[str, bool] = {}
    for node in outline.nodes:
        is_narrow = bool(node.sources) and all(results[source] for source in node.sources)
        if node.sources:
            inputs.setdefault(node.module, is_narrow)
        results.append(is_narrow or node.name.startswith(_PRODUCTS))
    return {module for module, is_narrow in inputs.items() if is_narrow}


def _if_worth_it(facts: FitFacts, line: str, gain_ms: float, note: str = "") -> Advice | None:
    is_worth_it = gain_ms >= _LEAST_GAIN * facts.step_ms
    return Advice(line, f"{gain_ms:,.1f} ms a step", note) if is_worth_it else None
