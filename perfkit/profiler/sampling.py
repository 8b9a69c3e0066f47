"""The measurements of a step other than its phases: memory, each module's costs, and operations."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from perfkit.core.interrupts import uninterrupted
from perfkit.core.warn import WarnOnce
from perfkit.formats.sizes import MIB
from perfkit.formats.step_profile import Finding
from perfkit.measure.step_clock import PAUSED, StepClock
from perfkit.profiler.advice.facts import StepDetails, StepOutline
from perfkit.profiler.batch_sizes import BatchSizes
from perfkit.profiler.frozen_weights import FrozenWeights
from perfkit.profiler.memory import StepMemory
from perfkit.profiler.memory_growth import LeakDetector
from perfkit.profiler.module_schedule import ModuleProfileSchedule
from perfkit.profiler.report.findings import growth_finding, retries_finding
from perfkit.profiler.steps import WARM_UP_BATCHES, MeasuredBatch
from perfkit.trainer.packages import has_torch_profiler

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class StepSampler:
    """Runs the memory meter or the module profiler on the batches that are due, and watches memory grow.

    Both slow a step, so a batch gets one at most, and the clock is paused while it starts and stops.

    Attributes:
        figures: `summary/*` metrics that belong to no step.
        findings: What was warned of, by topic.
    """

    def __init__(
        self,
        trainer: Trainer,
        devices: Sequence[torch.device],
        clock: StepClock[Any],
        warn_once: Callable[[str], None],
    ) -> None:
        self._clock, self._warn_once = clock, warn_once
        self._warn_on_any_rank = WarnOnce()
        self._of_rank = f" of rank {trainer.global_rank}" if trainer.world_size > 1 else ""
        blocked = has_torch_profiler(trainer)  # Only one torch profiler can run at a time.
        self._memory = StepMemory(trainer, devices, blocked=blocked)
        self._growth = LeakDetector(devices)
        self._device, self._frozen = devices[0], FrozenWeights(trainer.lightning_module)
        self._warm_at = time.perf_counter(), time.process_time()
        self.modules = ModuleProfileSchedule(trainer, devices, may_count=not blocked)
        self.figures: dict[str, float] = {}
        self.findings: dict[str, Finding] = {}

    def begin(self, step: MeasuredBatch, number: int, batch: Any, sizes: BatchSizes, planning: bool) -> None:
        """Starts what is due on this fit's batch `number`, counted from 1, and sets `step.metered`."""
        if self._memory.begin(sizes.elements, step.steady):
            self._off_the_clock(self._memory.start_meter, batch)
            step.metered = self._memory.meter is not None
        if number == WARM_UP_BATCHES + 1:
            self._warm_at = time.perf_counter(), time.process_time()
            if step.steady and not step.metered:
                self._warn_once(
                    "Another torch profiler is running, so StepProfiler cannot measure exact memory. "
                    "Turn that profiler off to get it."
                )
        if not (step.metered or planning) and self.modules.is_due(number, sizes.shape):
            self._off_the_clock(self.modules.start, number, batch)
            step.metered = self.modules.running is not None

    def set_in_optimizer(self, inside: bool) -> None:
        """Says when the optimizer works, which counts neither for a module nor as activations."""
        if profiler := self.modules.running:
            profiler.set_paused(inside)
        if meter := self._memory.meter:
            meter.begin_optimizer() if inside else meter.end_optimizer()

    def end(self, step: MeasuredBatch, number: int, batch: Any, sizes: BatchSizes, planning: bool) -> None:
        """Stops what `begin` started, and sets `step.memory` and `step.flops`."""
        if step.metered:
            self._off_the_clock(self.modules.end, None if planning else sizes.shape)
            step.memory = self._off_the_clock(self._memory.end)
        else:
            step.memory = self._memory.end()
        step.flops = self.modules.flop_model.flops(sizes.shape)
        if self._memory.unreported:
            self._warn_once(
                f"The allocator of {min(self._memory.unreported)} does not report to torch's profiler, so "
                "StepProfiler adds up the sizes of the tensors that backward needs. That is a lower bound."
            )
        if step.steady and number >= self._growth.due_batch and not self._growth.found:
            self._growth.look(number, batch)
            self._report_growth()
        if retries := step.memory.get("memory/allocator_retries"):
            self._report(retries_finding(int(retries)))

    def abandon_step(self) -> None:
        """Stops whatever still runs, and keeps nothing of it."""
        with contextlib.ExitStack() as stops:  # Each is stopped, even if another fails.
            stops.callback(self._memory.abandon)
            stops.callback(self.modules.end, None)

    def finish(self) -> None:
        self._growth.judge()
        self._report_growth()

    def details(self) -> StepDetails:
        """Returns what advice needs to know of the steps. Call it as training ends."""
        busy_cores = (time.process_time() - self._warm_at[1]) / (time.perf_counter() - self._warm_at[0])
        outline = self.modules.outline or StepOutline()
        memory, frozen = self._memory, self._frozen.unchanged()
        return StepDetails(self._device, outline, memory.fullest, frozen, busy_cores, memory.fullest_rows)

    def _off_the_clock(self, action: Callable[..., Any], *args: Any) -> Any:
        self._clock.enter(PAUSED)
        with uninterrupted():  # Ctrl-C must not leave torch's profiler on.
            result = action(*args)
        self._clock.leave()
        return result

    def _report_growth(self) -> None:
        if growth := self._growth.found:
            self.figures["summary/growth_mib_per_step"] = growth.bytes_per_step / MIB
            self._report(growth_finding(growth.device + self._of_rank, growth.bytes_per_step, growth.steps))

    def _report(self, finding: Finding) -> None:
        self.findings[finding.topic] = finding
        self._warn_on_any_rank(str(finding), finding.topic)
