"""Which batches get the exact memory meter, and the memory metrics of each batch."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from perfkit.core.interrupts import uninterrupted
from perfkit.formats.sizes import MIB
from perfkit.measure.memory import AllocationTrace, MemoryMeter, MemoryReading
from perfkit.profiler.memory_estimate import MemoryEstimate
from perfkit.profiler.memory_plans import runs_microbatches
from perfkit.trainer.batches import ends_optimizer_step, evident_batch_size

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_FIRST_BATCHES = 2  # The second is the first to hold optimizer state throughout.
_TIME_SHARE, _TIME_SHARE_ALONE = 0.001, 0.02  # What routine samples may cost.
_METERED_SLOWDOWN = 0.05
_LEAST_BATCHES_BETWEEN, _LEAST_EVALUATED_BETWEEN = 20, 3
# Ranks sample on a count, not by their own clocks, so that they are all slowed in the same batch.
_BATCHES_BETWEEN_ON_RANKS = 500
_LARGER = 1.05


class StepMemory:
    """Gives training batches their memory metrics, and picks those that get the exact meter."""

    def __init__(self, trainer: Trainer, devices: Sequence[torch.device], *, blocked: bool) -> None:
        self._trainer, self._blocked = trainer, blocked
        self._has_peers = trainer.world_size > 1
        self._names = [str(device) for device in devices]
        self._cuda = CudaPeaks(devices)
        self.meter: MemoryMeter | None = None
        self.unreported: set[str] = set()  # devices on which the meter has seen nothing
        self.fullest: AllocationTrace | None = None  # of the sampled batches after the first
        self._fullest_bytes = self.fullest_rows = self._rows = 0
        self._estimate: MemoryEstimate | None = None
        self._batches = 0
        self._sampled_batch = 0
        self._due_at = 0.0
        self._largest = self._largest_yet = 0  # of the steady batches since the last plan, and of the others
        # What a steady step has still to be measured doing: anything at all, and stepping the optimizer.
        self._wants_any = self._wants_stepping = True
        self._started_at = self._start_cost = 0.0

    def begin(self, elements: int, steady: bool) -> bool:
        """Begins a batch of that many elements, and returns whether it is due for the exact meter."""
        if self._cuda.devices:
            self._cuda.reset()
        self._batches += 1
        if self._blocked:
            return False
        if not steady:  # A new plan may follow.
            self._wants_any = self._wants_stepping = True
            self._largest, is_largest = 0, elements > self._largest_yet * _LARGER
            self._largest_yet = elements if is_largest else self._largest_yet
            return self._batches <= _FIRST_BATCHES or is_largest
        since = self._batches - self._sampled_batch
        if self._has_peers:
            routine = self._batches % _BATCHES_BETWEEN_ON_RANKS == 0
        else:
            routine = since >= _LEAST_BATCHES_BETWEEN and time.perf_counter() >= self._due_at
        larger = elements > self._largest * _LARGER
        if routine or larger:  # Under accumulation, batches differ within a cycle.
            self._wants_any = self._wants_stepping = True
        stepping = self._wants_stepping and ends_optimizer_step(self._trainer)
        if not (self._wants_any or stepping):
            return False
        self._wants_any, self._wants_stepping = False, self._wants_stepping and not stepping
        self._largest = max(self._largest, elements)
        return True

    def start_meter(self, batch: Any) -> None:
        self._started_at = time.perf_counter()
        self._sampled_batch, self._rows = self._batches, evident_batch_size(batch, self._trainer) or 0
        meter = MemoryMeter(self._trainer.lightning_module, self._trainer.optimizers, batch)
        self.meter = meter if meter.start() else None
        if self.meter is not None and self.unreported:
            self._estimate = MemoryEstimate(self._trainer.lightning_module, self._trainer.optimizers, batch)
        self._start_cost = time.perf_counter() - self._started_at
        self._due_at = self._started_at + self._start_cost / _TIME_SHARE

    def end(self) -> dict[str, float]:
        if self.meter is None and not self._cuda.devices:
            return {}
        peaks, reserved = self._cuda.read()
        counted = list(peaks)
        metrics = {"memory/reserved_mib": max(reserved.values()) / MIB} if reserved else {}
        if reserved and self._cuda.retries is not None:
            metrics["memory/allocator_retries"] = self._cuda.retries
        if self.meter is not None:
            stopping_at = time.perf_counter()
            reading = self._stop(self.meter)
            now = time.perf_counter()
            cost = self._start_cost + now - stopping_at + _METERED_SLOWDOWN * (stopping_at - self._started_at)
            self._due_at = now + cost / _TIME_SHARE
            held = [name for name in self._names if name in reading.peak_bytes]
            if not held and not self.unreported:  # A device may keep its tensors in another's allocator.
                held = list(reading.peak_bytes)
            counted = counted or held
            peaks = {name: reading.peak_bytes[name] for name in held} | peaks
            if known := [
                reading.activation_bytes[name] for name in counted if name in reading.activation_bytes
            ]:
                metrics["memory/activation_mib"] = max(known) / MIB
        if counted:
            metrics["memory/peak_mib"] = max(peaks[name] for name in counted) / MIB
        if len(self._names) > 1:
            metrics |= {f"memory/{name}/peak_mib": peak / MIB for name, peak in peaks.items()}
        return metrics

    def _stop(self, meter: MemoryMeter) -> MemoryReading:
        estimate, self._estimate, self.meter = self._estimate, None, None
        try:
            trace = meter.stop_for_complete_trace()
        finally:
            estimated = estimate.stop() if estimate else MemoryReading({}, {})
        self.unreported |= trace.unreported
        if self._batches == 1:  # Libraries allocate their workspaces in it.
            trace.mark_as_static(trace.survivors())
        if runs_microbatches(self._trainer):  # Their sum reaches the weights only after the last.
            gradients = [block for block, end in trace.activations.items() if end != block.freed]
            trace.activations |= {block: block.born for block in gradients}
        measured = trace.reading()
        if self._batches > 1 and (peak := max(measured.peak_bytes.values(), default=0)) > self._fullest_bytes:
            self.fullest, self._fullest_bytes, self.fullest_rows = trace, peak, self._rows
        return MemoryReading(
            estimated.peak_bytes | measured.peak_bytes, estimated.activation_bytes | measured.activation_bytes
        )

    def abandon(self) -> None:
        if self.meter is not None:
            self._stop(self.meter)


class EvaluationMemory:
    """Measures the peak of validation, test or predict: of all batches on CUDA, else of sampled ones."""

    def __init__(self, trainer: Trainer, devices: Sequence[torch.device], *, blocked: bool) -> None:
        self._trainer = trainer
        self._cuda = CudaPeaks(devices)
        self._samples = not blocked and not self._cuda.devices
        # A generated batch's memory does not show in its shape, so a stage of its own is sampled more often.
        self._time_share = _TIME_SHARE if trainer.state.fn == "fit" else _TIME_SHARE_ALONE
        self._meter: MemoryMeter | None = None
        self._largest: dict[int, int] = {}  # by loader
        self._due_at = self._started_at = self._start_cost = 0.0
        self._peak = self._batches_since = 0

    def begin(self) -> None:
        self._cuda.reset()
        self._peak = 0
        if time.perf_counter() >= self._due_at:
            self._largest.clear()

    def is_due(self, elements: int, loader: int) -> bool:
        """Whether the next batch, of that many elements, is to get the exact meter."""
        self._batches_since += 1
        largest = self._largest.get(loader, -1)
        routine = self._batches_since > _LEAST_EVALUATED_BETWEEN and time.perf_counter() >= self._due_at
        if not self._samples or not (routine or elements > largest * _LARGER):
            return False
        self._largest[loader], self._batches_since = max(largest, elements), 0
        return True

    def start_meter(self, batch: Any) -> bool:
        self._started_at = time.perf_counter()
        meter = MemoryMeter(self._trainer.lightning_module, self._trainer.optimizers, batch)
        with uninterrupted():
            self._meter = meter if meter.start() else None
        self._start_cost = time.perf_counter() - self._started_at
        return self._meter is not None

    def stop_meter(self) -> None:
        if self._meter is not None:
            stopping_at = time.perf_counter()
            with uninterrupted():
                meter, self._meter = self._meter, None
                trace = meter.stop_for_complete_trace()
            if not trace.unreported:
                self._peak = max([self._peak, *trace.reading().peak_bytes.values()])
            now = time.perf_counter()
            cost = self._start_cost + now - stopping_at + _METERED_SLOWDOWN * (stopping_at - self._started_at)
            self._due_at = now + cost / self._time_share

    def peak_mib(self) -> float | None:
        return max([self._peak, *self._cuda.read()[0].values()]) / MIB or None


class CudaPeaks:
    """Reads the CUDA allocator's peak counters, which is cheap and never synchronises.

    It touches only the devices given, so that no context is made on any other.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = [device for device in devices if device.type == "cuda"]
        # As of the last `read`: how often an allocation had to empty the cache first, if that is counted.
        self.retries: int | None = None
        self._earlier_retries = {
            device: torch.cuda.memory_stats_as_nested_dict(device).get("num_alloc_retries", 0)
            for device in self.devices
        }

    def reset(self) -> None:
        if self.devices and torch.cuda.is_initialized():
            for device in self.devices:
                torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> tuple[dict[str, int], dict[str, int]]:
        """The peaks since `reset` of allocated and of reserved bytes, by device."""
        allocated, reserved, retries = {}, {}, 0
        for device in self.devices:
            if stats := torch.cuda.memory_stats_as_nested_dict(device):
                allocated[str(device)] = stats["allocated_bytes"]["all"]["peak"]
                reserved[str(device)] = stats["reserved_bytes"]["all"]["peak"]
                retries += max(0, stats["num_alloc_retries"] - self._earlier_retries[device])
        self.retries = retries if allocated and torch.cuda.get_allocator_backend() == "native" else None
        return allocated, reserved
