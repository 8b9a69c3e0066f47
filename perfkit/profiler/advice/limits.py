"""Estimates limits that `MemoryBudget` would meet, and the peak under each, from a sampled step.

Its own search runs the user's step again, which the profiler may not. So each estimate is of one technique
that surely applies. The lowest of them is also about the peak that the search arrives at, since no cheaper
technique gets that far.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from perfkit.core.snapshot import reachable
from perfkit.core.storages import distinct_storages
from perfkit.measure.memory import AllocationTrace, bytes_by_device, state_tensors
from perfkit.memory.techniques.obstacles import obstacles_in
from perfkit.memory.techniques.step_in_backward import StepInBackward
from perfkit.microbatch.obstacles import obstacle_in
from perfkit.profiler.advice.facts import FitFacts
from perfkit.profiler.advice.least_budget import safe_share

_SHARES = (0.5, 0.6, 0.7)  # of the activation peak
_MARGIN = 0.12  # of the gain, between the expected peak and the limit
_CLEARLY_MORE = 1.25  # Only dry runs show whether samples meet, so micro-batches must be worth the doubt.
_TILES = 0.25  # of the logits, in the tiles that exist at one time
_PRODUCT, _OVER_CLASSES = (
    re.compile(r"(Add)?mmBackward|LinearBackward", re.I),
    re.compile("Softmax|Logsumexp"),
)


class Limit(NamedTuple):
    """A `max_memory`, the whole peak that is expected under it, and how that is reached."""

    limit_bytes: float
    peak_bytes: float
    how: str


def lowest_limit(facts: FitFacts, trace: AllocationTrace) -> Limit | None:
    """Returns the limit for the fullest device, or None if no technique surely lowers its peak."""
    peaks = trace.reading().peak_bytes
    device = max(peaks, key=peaks.__getitem__)
    step = _Step(facts, trace, device, peaks[device])
    found = [*step.recomputed(), *step.tiled(), *step.updated_in_backward()]
    gain = max((step.peak - each.peak_bytes for each in found), default=0)
    found += [each for each in step.halved() if step.peak - each.peak_bytes > _CLEARLY_MORE * gain]
    others = max((peak for name, peak in peaks.items() if name != device), default=0)
    usable = (each for each in found if each.limit_bytes >= others)  # The limit holds on every device.
    best = min(usable, key=lambda each: each.peak_bytes, default=None)
    return best and best._replace(limit_bytes=best.limit_bytes + _unmetered_bytes(facts.trainer, device))


def _unmetered_bytes(trainer: Any, device: str) -> int:
    """Returns DDP's buckets and what callbacks hold. A limit counts them, and the meter does only on CUDA."""
    if device.startswith("cuda"):
        return 0
    model = trainer.lightning_module
    users = [vars(each) for each in trainer.callbacks if not type(each).__module__.startswith("perfkit.")]
    held = [item for item in reachable(users) if isinstance(item, Tensor)]
    own = [
        *state_tensors(model, trainer.optimizers),
        *(w.grad for w in model.parameters() if w.grad is not None),
    ]
    buckets = (w for w in model.parameters() if w.requires_grad and trainer.strategy.model is not model)
    both, metered, copied = (
        bytes_by_device(distinct_storages(tensors))[device] for tensors in (held + own, own, buckets)
    )
    return both - metered + copied


def levels_of(trace: AllocationTrace, device: str) -> np.ndarray:
    """Returns the bytes in use at each moment of the step, less those at its start."""
    allocated = ((b.born, b.freed, b.nbytes) for b in trace.timeline.blocks if b.device == device)
    released = ((start, end, -n) for where, (start, end, n) in trace.released if where == device)
    return trace.timeline.levels(itertools.chain(allocated, released))


def gain_of_capping(trace: AllocationTrace, device: str, most_bytes: float) -> float:
    """Returns how far the step's peak would fall if its activations never exceeded `most_bytes`."""
    levels = levels_of(trace, device)
    excess = np.maximum(0, trace.activation_levels(device, trace.activations) - most_bytes)
    return float(levels.max() - (levels - excess).max())


class _Step:
    """One device's memory in a plain step. Each public method yields a technique's limit, if it has one."""

    def __init__(self, facts: FitFacts, trace: AllocationTrace, device: str, peak: int) -> None:
        self._facts, self._trace, self._device, self.peak = facts, trace, device, peak
        self._trainer, self._model = facts.trainer, facts.trainer.lightning_module
        self._nodes, self._obstacles = facts.details.outline.nodes, obstacles_in(facts.trainer)
        self._levels = trace.resident_bytes[device] + levels_of(trace, device)
        self._activations = trace.activation_levels(device, trace.activations)
        trained = distinct_storages(weight for weight in self._model.parameters() if weight.requires_grad)
        self._gradients = bytes_by_device(trained)[device]
        old = [(0, freed, nbytes) for where, (freed, _, nbytes) in trace.released if where == device]
        self._fixed = trace.resident_bytes[device] - sum(nbytes for *_, nbytes in old)
        if "release_gradients" not in self._obstacles:  # It costs nothing, so every plan has it.
            self._levels -= trace.timeline.levels(old)

    def _limit(self, peak: float, how: str) -> Limit:
        return Limit(peak + _MARGIN * (self.peak - peak), peak, how)

    def recomputed(self) -> Iterator[Limit]:
        least = safe_share(self._model, self._facts.details.outline, self._trace, self._device)
        if share := next((each for each in _SHARES if each >= least), None):
            excess = np.maximum(0, self._activations - share * self._activations.max())
            # Recompute stops at the limit, so a margin is lost to the gain.
            peak = self._limit(float((self._levels - excess).max()), "").limit_bytes
            yield Limit(peak, peak, "recomputing activations")

    def tiled(self) -> Iterator[Limit]:
        """The logits are what a softmax keeps after the last product. One copy of them stays."""
        nodes, trace = self._nodes, self._trace
        last = max((at for at, node in enumerate(nodes) if _PRODUCT.match(node.name)), default=len(nodes))
        size = max((node.kept_bytes for node in nodes[last:] if _OVER_CLASSES.search(node.name)), default=0)
        inner = max((node.kept_bytes for node in nodes[:last]), default=0)
        if "tiled_loss" in self._obstacles or size <= 2 * inner:
            return
        of_weights = {weight.nbytes for weight in self._model.parameters()}
        copies = [b for b in trace.activations if b.nbytes > inner and b.nbytes * 2 >= size]
        held = trace.activation_levels(self._device, (b for b in copies if b.nbytes not in of_weights))
        excess = np.maximum(0, held - (1 + _TILES) * size)
        yield self._limit(float((self._levels - excess).max()), "running the loss a few rows at a time")

    def updated_in_backward(self) -> Iterator[Limit]:
        """The plan allows for more temporaries than most updates make, so the limit lies further above."""
        if "step_in_backward" not in self._obstacles:
            allowed = StepInBackward(self._trainer.optimizers[0], ()).waiting_bytes()[self._device]
            temporaries = max((np.ptp(levels) for levels in self._in_updates()), default=0)
            peak = self._fixed + int(self._activations.max())
            planned = self._limit(peak + allowed, "updating each weight during backward")
            if planned.limit_bytes < self.peak:
                yield planned._replace(peak_bytes=peak + min(allowed / 2, temporaries))

    def _in_updates(self) -> list[np.ndarray]:
        spans = (self._levels[start:end] for start, end in self._trace.optimizer_spans)
        return [levels for levels in spans if len(levels)]

    def halved(self) -> Iterator[Limit]:
        rows, trainer = self._facts.details.rows, self._trainer
        mixes_samples = any("BatchNorm" in node.name for node in self._nodes)
        if rows < 2 or mixes_samples or not self._nodes or obstacle_in(trainer):
            return
        state = bytes_by_device(distinct_storages(state_tensors(self._model, trainer.optimizers)))
        batch = min(max(0, self._fixed - state[self._device]), self._activations.max())  # It is copied.
        stays = self._gradients * ("release_gradients" in self._obstacles)
        piece = (self._activations.max() + batch) * math.ceil(rows / 2) / rows
        peak = self._fixed + self._gradients + stays + batch + piece
        at_the_update = (levels.max() for levels in self._in_updates())
        how = "micro-batches, which change only rounding and any dropout masks"
        yield self._limit(float(max([peak, *at_the_update])), how)
