"""Which batches the module profiler runs on, and the medians of what it measured."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from perfkit.formats.step_profile import ModuleCost
from perfkit.profiler.advice.facts import StepOutline
from perfkit.profiler.flops import BatchShape, FlopModel
from perfkit.profiler.memory_plans import runs_microbatches
from perfkit.profiler.module_profiler import ModuleProfiler
from perfkit.trainer.protocols import HasPlan
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# The first samples follow the memory meter's two batches, in warm-up, which no summary rests on.
_FIRST_BATCH, _FIRST_SAMPLES = 3, 3
_PROMPT_COUNTS = 5  # for new shapes, and steps that differ. Reading the profiler's events takes long.
_PROMPT_TRIES = 24  # in a whole fit; after those, whatever is wanted waits for a routine sample
_SAMPLES_KEPT = 9
_TIME_SHARE, _PROFILED_SLOWDOWN = 0.0005, 0.1
_LEAST_BATCHES_BETWEEN = 100
# Ranks go by a count, so that they are all slowed in the same batch; the memory meter's is another.
_BATCHES_BETWEEN_ON_RANKS = 1001


class ModuleProfileSchedule:
    """Runs a `ModuleProfiler` on the batches that are due, and keeps the latest results."""

    def __init__(self, trainer: Trainer, devices: Sequence[torch.device], *, may_count: bool) -> None:
        self._trainer, self._devices, self._may_count = trainer, devices, may_count
        self._has_peers = trainer.world_size > 1
        self.running: ModuleProfiler | None = None
        self._hooks = StepHooks(trainer, Order.PROFILER)
        self._tries = self._profiled_batch = 0
        self._due_at = self._started_at = self._cost = 0.0
        self._counts = False
        self._model_state: object = None
        self._tables: deque[list[ModuleCost]] = deque(maxlen=_SAMPLES_KEPT)
        self._forget()

    def _forget(self) -> None:
        self.flop_model = FlopModel()
        self.outline: StepOutline | None = None  # of the first step that was sampled
        self._unread: deque[ModuleProfiler] = deque()
        self._wanted, self._wants_count, self._counts_left = _FIRST_SAMPLES, True, _PROMPT_COUNTS
        self._extents_counted: set[tuple[int, int]] = set()
        self._tables_are_stale = True  # They stay until there is a newer one.

    def note_model_state(self, features: Iterable[HasPlan]) -> None:
        """Starts sampling anew if a plan has changed, or layers were frozen or thawed."""
        trainer = self._trainer
        plans = [feature.plan for feature in features]
        state = plans, [weight.requires_grad for weight in trainer.lightning_module.parameters()]
        if state != self._model_state:
            self._model_state = state
            self._forget()

    def is_due(self, batches: int, shape: BatchShape) -> bool:
        if batches < _FIRST_BATCH:
            return False
        if self._tries < _PROMPT_TRIES:
            is_new = self._wants_count or self.flop_model.flops(shape) is None
            self._counts = self._may_count and is_new and self._counts_left > 0
            if self._counts or self._wanted > 0:
                self._tries += 1
                return True
        self._counts = self._may_count
        if self._has_peers:
            return batches % _BATCHES_BETWEEN_ON_RANKS == 0
        return (
            batches >= self._profiled_batch + _LEAST_BATCHES_BETWEEN and time.perf_counter() >= self._due_at
        )

    def start(self, batches: int, batch: Any) -> None:
        self._profiled_batch, self._started_at = batches, time.perf_counter()
        outline = None if self.outline else StepOutline()
        profiler = self.running = ModuleProfiler(
            self._trainer.lightning_module, self._devices, batch, outline, runs_microbatches(self._trainer)
        )
        if profiler.start(count=self._counts):
            self._hooks.on(Point.FORWARD_PASS, profiler.forward)
        else:
            self.running = None
        self._cost = time.perf_counter() - self._started_at

    def end(self, shape: BatchShape | None) -> None:
        """Stops the running profiler. Without a shape, the step was unusual and its results are dropped."""
        profiler, self.running = self.running, None
        if profiler is None:
            return
        stopping_at = time.perf_counter()
        self._hooks.close()
        profiler.stop()
        if shape is not None and profiler.is_valid:
            self._wanted -= 1
            self.outline = self.outline or profiler.outline
            self._unread.append(profiler)
            if self._counts:
                self._counts_left -= 1
                self._extents_counted.add(profiler.extent)
            self._wants_count = profiler.extent not in self._extents_counted
            if profiler.flops is not None:
                self.flop_model.add(shape, profiler.flops)
        self._read(wait=False)
        now = time.perf_counter()
        self._cost += now - stopping_at + _PROFILED_SLOWDOWN * (stopping_at - self._started_at)
        self._due_at = now + self._cost / _TIME_SHARE

    def _read(self, *, wait: bool) -> None:
        while self._unread and (costs := self._unread[0].costs(wait=wait)) is not None:
            self._unread.popleft()
            if self._tables_are_stale:
                self._tables.clear()
                self._tables_are_stale = False
            self._tables.append(costs)

    def medians(self, *, wait: bool = False) -> tuple[list[ModuleCost], int]:
        """Each module's median over the sampled steps that it ran in, and how many there were."""
        self._read(wait=wait)
        if not self._tables:
            return [], 0
        by_name: dict[str, list[ModuleCost]] = {}
        for table in self._tables:
            for cost in table:
                by_name.setdefault(cost.name, []).append(cost)
        figures = ("calls", "forward_ms", "backward_ms", "recompute_ms", "kept_bytes")
        medians = [
            costs[0].model_copy(
                update={name: statistics.median_low(getattr(c, name) for c in costs) for name in figures}
            )
            for costs in by_name.values()
        ]
        return medians, len(self._tables)


def slowest_of(tables: Iterable[list[ModuleCost]], model: torch.nn.Module) -> list[ModuleCost]:
    """Returns each module's costs on the rank where it is slowest. A pipeline's ranks run different ones."""
    slowest = {
        cost.name: cost
        for cost in sorted((cost for table in tables for cost in table), key=lambda cost: cost.ms)
    }
    order = {path: place for place, (path, _) in enumerate(model.named_modules())}
    return sorted(slowest.values(), key=lambda cost: order.get(cost.name, len(order)))
