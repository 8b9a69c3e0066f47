"""Times one benchmark case on one rank, and measures its memory."""

from __future__ import annotations

import random
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from perfkit.bench.workload import Workload
from perfkit.core.devices import CPU
from perfkit.core.rng import RandomState
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import shapes_in
from perfkit.formats.bench_config import Settings
from perfkit.measure.memory import MemoryMeter, bytes_by_device
from perfkit.measure.timing import Action, time_calls, time_stages


@dataclass(frozen=True)
class WarmUpResult:
    """What is known about a case after its warm-up."""

    module: str
    input_shapes: list[list[int]]
    device: str
    threads: int
    step_ms: float


def seed_all(seed: int, devices: list[torch.device]) -> None:
    """Seeds Python, NumPy, the CPU and `devices`.

    Unlike `torch.manual_seed`, it leaves other devices' generators alone.
    """
    random.seed(seed)
    np.random.seed(seed)
    for device in {CPU, *devices}:
        RandomState(None, device).set(torch.Generator(device).manual_seed(seed).get_state())


class CaseRunner:
    """Runs the step of one workload on one rank."""

    def __init__(self, workload: Workload, settings: Settings) -> None:
        self.workload, self._settings = workload, settings
        self._devices = workload.devices()
        module = workload.module
        if not settings.forward_only and not any(tensor.requires_grad for tensor in workload.tensors()):
            for tensor in workload.input_tensors():  # Without weights, backward is for the inputs.
                tensor.requires_grad_(tensor.is_floating_point())
        called = DistributedDataParallel(module) if settings.ranks > 1 else module
        self._release = _gradient_release(workload)
        self._step, self._stages = _step_of(workload, called, self._release, settings.forward_only)

    def warm_up(self) -> WarmUpResult:
        settings, workload = self._settings, self.workload
        seed_all(settings.seed, self._devices)
        if settings.warmup:
            self._step()  # Untimed: it may compile, which needs the garbage collector.
        # One more step says how many repeats fill a run.
        count = max(settings.warmup - 1, 0) + (settings.repeats is None)
        times = [time_calls(self._step, self._devices).ms for _ in range(count)]
        self._release()
        return WarmUpResult(
            module=type(workload.module).__name__,
            input_shapes=shapes_in((workload.inputs, workload.kwargs)),
            device=", ".join(map(str, self._devices)),
            threads=torch.get_num_threads(),
            step_ms=min(times, default=0.0),
        )

    def run(self, number: int, repeats: int, settle: bool) -> tuple[float, float, float]:
        """Returns the wall, forward and backward milliseconds of a step, as means over `repeats` steps.

        `settle` runs an untimed step first, to refill the caches after another case has run.
        """
        seed_all(self._settings.seed + number, self._devices)
        if settle:
            self._step()
        self._barrier()
        if self._settings.forward_only:
            ms = time_calls(self._step, self._devices, repeats).ms
            return ms, ms, 0.0
        rows = time_stages(self._stages, self._devices, repeats)
        clearing, forward, backward = map(statistics.fmean, zip(*rows, strict=True))
        wall = clearing + forward + backward
        if repeats > 1:  # Timing the parts slows a step this short, so it is timed again as a whole.
            self._barrier()
            wall = time_calls(self._step, self._devices, repeats).ms
        self._release()
        return wall, forward, backward

    def memory(self) -> tuple[int, int] | None:
        """Returns a step's whole peak and activation peak, on the fullest device."""
        meter = MemoryMeter(self.workload.module)
        started = meter.start()
        try:
            self._step()  # Run it even if it is not measured, since other ranks may be waiting for it.
        finally:
            trace = meter.stop_for_trace() if started else None
        self._release()
        if trace is None or not trace.is_complete:
            return None
        # Count only this case's tensors. CUDA's allocator also counts other cases, and the user's.
        trace.resident_bytes = bytes_by_device(distinct_storages(self.workload.tensors()))
        if self._settings.ranks > 1:  # DDP's buckets
            trained = (weight for weight in self.workload.module.parameters() if weight.requires_grad)
            trace.resident_bytes += bytes_by_device(distinct_storages(trained))
        reading = trace.reading()
        peak, activations = (
            max(by_device.get(str(device), 0) for device in self._devices)
            for by_device in (reading.peak_bytes, reading.activation_bytes)
        )
        return peak, activations

    def _barrier(self) -> None:
        if self._settings.ranks > 1:
            torch.distributed.barrier()


def _gradient_release(workload: Workload) -> Action:
    root = workload.module
    # Opacus frees its per-sample gradients in a `zero_grad` of its own, which no wrapper would call.
    special = [
        part
        for part in root.modules()
        if part is not root and type(part).zero_grad is not nn.Module.zero_grad
    ]
    inputs = [tensor for tensor in workload.input_tensors() if tensor.requires_grad]

    def release() -> None:
        root.zero_grad(True)
        for part in special:
            part.zero_grad(True)
        for tensor in inputs:
            tensor.grad = None

    return release


def _step_of(
    workload: Workload, called: nn.Module, release: Action, forward_only: bool
) -> tuple[Action, list[Action]]:
    """Returns the whole step, and the same step in three parts: clearing gradients, forward and backward."""
    inputs, kwargs, loss_fn = workload.inputs, workload.kwargs, workload.loss_fn
    outputs: list[Any] = []

    def step() -> None:
        release()
        loss_fn(called(*inputs, **kwargs)).backward()

    def forward() -> None:
        outputs.append(called(*inputs, **kwargs))

    def backward() -> None:
        loss_fn(outputs.pop()).backward()

    return (lambda: called(*inputs, **kwargs)) if forward_only else step, [release, forward, backward]
