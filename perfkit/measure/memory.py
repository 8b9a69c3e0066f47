"""The memory meter: a step's whole peak and its activation peak, in live tensor bytes."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from perfkit._torch.autograd import in_backward, wrap_backward
from perfkit._torch.tensors import address_of, const_address_of, no_dispatch, no_torch_function
from perfkit.core.storages import distinct_storages, flat_view, storages_of
from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError
from perfkit.measure.allocations import Allocation, AllocationLog, Timeline
from perfkit.patches import Patches

Span = tuple[int, int | None, int]


@dataclass(frozen=True)
class MemoryReading:
    """The total peak and the activation peak, by device. A device that reports nothing is left out."""

    peak_bytes: dict[str, int]
    activation_bytes: dict[str, int]


@dataclass
class AllocationTrace:
    """The allocations of one measurement, classified as activations, gradients or static memory."""

    timeline: Timeline
    resident_bytes: Counter[str]  # at the start, gradients included
    activations: dict[Allocation, int | None] = field(default_factory=dict)  # block -> until when it is one
    released: list[tuple[str, Span]] = field(default_factory=list)  # resident bytes that went away
    optimizer_spans: list[tuple[int, int | None]] = field(default_factory=list)
    static_bytes: Counter[str] = field(default_factory=Counter)  # allocated once, such as a workspace
    unreported: set[str] = field(default_factory=set)  # devices whose allocator gives no events
    gradients: list[tuple[str, Span]] = field(default_factory=list)  # new ones, from their accumulation on
    backward_start: int = 0  # of the last backward pass

    @property
    def is_complete(self) -> bool:
        return self.timeline.length > 0 and not self.timeline.has_gaps and not self.unreported

    def survivors(self) -> list[Allocation]:
        """Returns the activations that were still allocated when the measurement ended."""
        return [block for block, end in self.activations.items() if end is None]

    def mark_as_static(self, blocks: Iterable[Allocation]) -> None:
        for block in blocks:
            del self.activations[block]
            self.static_bytes[block.device] += block.nbytes

    @property
    def devices(self) -> list[str]:
        return sorted(
            {*self.resident_bytes, *(block.device for block in self.timeline.blocks)} - self.unreported
        )

    def activation_levels(self, device: str, blocks: Iterable[Allocation]) -> np.ndarray:
        levels = self.timeline.levels(
            (block.born, self.activations[block], block.nbytes) for block in blocks if block.device == device
        )
        for start, end in self.optimizer_spans:
            levels[start:end] = 0
        return levels

    def reading(self) -> MemoryReading:
        peaks, activations = {}, {}
        for device in self.devices:
            allocated = ((b.born, b.freed, b.nbytes) for b in self.timeline.blocks if b.device == device)
            released = ((start, end, -n) for where, (start, end, n) in self.released if where == device)
            growth = self.timeline.levels(itertools.chain(allocated, released))
            peaks[device] = self.resident_bytes[device] + int(growth.max(initial=0))
            activations[device] = int(self.activation_levels(device, self.activations).max(initial=0))
        return MemoryReading(peaks, activations)


def bytes_by_device(storages: Iterable[UntypedStorage]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for storage in storages:
        totals[str(storage.device)] += storage.nbytes()
    return totals


def trainable_bytes(model: nn.Module, sparse: Mapping[int, int] | None = None) -> Counter[str]:
    """Returns the bytes of all gradients. `sparse` has those of the sparse ones, by their weights' ids."""
    trained, sparse = [weight for weight in model.parameters() if weight.requires_grad], sparse or {}
    found = bytes_by_device(distinct_storages(weight for weight in trained if id(weight) not in sparse))
    for weight in (weight for weight in trained if id(weight) in sparse):
        found[str(weight.device)] += sparse[id(weight)]
    return found


def state_tensors(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Returns weights, buffers and optimizer state."""
    return [*model.parameters(), *model.buffers(), *tensors_in([optimizer.state for optimizer in optimizers])]


class MemoryMeter:
    """Measures the memory that a model uses between `start` and `stop`.

    A new gradient counts as an activation until it is accumulated into its weight's `.grad`.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = (), batch: Any = None) -> None:
        self.log = AllocationLog()
        self._model, self._optimizers = model, optimizers
        self._batch_storages = distinct_storages(tensors_in(batch))
        self._resident_bytes: Counter[str] = Counter()
        self._old_gradients: dict[int, tuple[str, int]] = {}
        self._release_marks: dict[int, int] = {}
        self._accumulations: list[tuple[int, int]] = []  # mark, address
        self._optimizer_marks: list[int] = []
        self._undo: list[Any] = []
        self._probed: set[str] = set()
        self._after_probes = self._before_backward = -1

    def start(self) -> bool:
        """Starts measuring. Returns False, and measures nothing, if another torch profiler is running."""
        if not self.log.start():
            return False
        parameters = [p for p in self._model.parameters() if not nn.parameter.is_lazy(p)]
        gradients = distinct_storages(p.grad for p in parameters if p.grad is not None)
        state = distinct_storages(state_tensors(self._model, self._optimizers))
        resident = {id(storage): storage for storage in (*state, *gradients, *self._batch_storages)}
        self._batch_storages = []
        self._resident_bytes = bytes_by_device(resident.values())
        self._probe_allocators()
        for device in self._resident_bytes:
            if device.startswith("cuda"):  # Its allocator also knows of library workspaces and DDP's buckets.
                self._resident_bytes[device] = torch.cuda.memory_allocated(device)
        for index, storage in enumerate(gradients):
            self._old_gradients[index] = (str(storage.device), storage.nbytes())
            self._undo.append(weakref.finalize(storage, self._on_release, index).detach)
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf:
                hook = parameter.register_post_accumulate_grad_hook(self._on_accumulate)
                self._undo.append(hook.remove)
        wrap_backward(patches := Patches(), self._on_backward)
        self._undo.append(patches.undo)
        return True

    def _on_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not in_backward():  # A reentrant checkpoint starts passes of its own.
            self._before_backward = self.log.mark()
        return run(*args, **kwargs)

    def _probe_allocators(self) -> None:
        """Allocates a byte on each device. MPS and `cudaMallocAsync` report nothing to the profiler."""
        self._probed = self._resident_bytes.keys() - {"meta"}
        with no_torch_function(), no_dispatch():
            for device in self._probed:
                torch.empty(1, dtype=torch.uint8, device=device)
        self._after_probes = self.log.mark()

    def _on_release(self, index: int) -> None:
        self._release_marks[index] = self.log.mark()

    def _on_accumulate(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            mark = self.log.mark()
            self._accumulations += [(mark, address_of(storage)) for storage in storages_of(parameter.grad)]

    def begin_optimizer(self) -> None:
        if len(self._optimizer_marks) % 2 == 0:
            self._optimizer_marks.append(self.log.mark())

    def end_optimizer(self) -> None:
        if len(self._optimizer_marks) % 2 == 1:
            self._optimizer_marks.append(self.log.mark())

    def stop(self) -> MemoryReading:
        trace = self.stop_for_complete_trace()
        if trace.unreported:
            raise PerfkitError(
                f"The allocator of {min(trace.unreported)} does not report to torch's profiler, so a limit "
                "on its memory cannot be checked. Leave the limit out."
            )
        return trace.reading()

    def stop_for_complete_trace(self) -> AllocationTrace:
        """Stops measuring, and returns the allocations. Raises if another profiler hid some of them."""
        trace = self.stop_for_trace()
        if trace.timeline.has_gaps:
            raise PerfkitError("Another torch profiler ran during the step, so its memory is unknown.")
        return trace

    def stop_for_trace(self) -> AllocationTrace:
        """Stops measuring, and returns the allocations, which may be incomplete."""
        while self._undo:
            self._undo.pop()()
        timeline = self.log.stop()
        unreported = self._probed - {block.device for block in timeline.blocks}
        begun = timeline.marks.get(self._after_probes, 0)
        timeline.blocks = [block for block in timeline.blocks if block.born >= begun]
        trace = AllocationTrace(
            timeline, self._resident_bytes, {block: block.freed for block in timeline.blocks}
        )
        trace.unreported = set() if timeline.has_gaps else unreported
        edges = [timeline.marks[mark] for mark in self._optimizer_marks if mark in timeline.marks]
        trace.backward_start = timeline.marks.get(self._before_backward, 0)
        trace.optimizer_spans = list(itertools.zip_longest(edges[::2], edges[1::2]))
        self._classify_gradients(trace)
        for storage in distinct_storages(state_tensors(self._model, self._optimizers)):
            if block := timeline.block_at(const_address_of(flat_view(storage)), timeline.length):
                trace.activations.pop(block, None)
        return trace

    def _classify_gradients(self, trace: AllocationTrace) -> None:
        timeline = trace.timeline
        for index, (device, nbytes) in self._old_gradients.items():
            released = timeline.marks.get(self._release_marks.get(index, -1))
            if released is not None:
                trace.released.append((device, (released, None, nbytes)))
        taken = [(timeline.marks[mark], at) for mark, at in self._accumulations if mark in timeline.marks]
        # Sharded gradients reach their weights without the hook.
        gradients = distinct_storages(p.grad for p in self._model.parameters() if p.grad is not None)
        unhooked = [(timeline.length, address_of(storage)) for storage in gradients]
        classified: set[Allocation] = set()
        for position, address in taken + unhooked:
            block = timeline.block_at(address, position)
            if block and block not in classified:
                classified.add(block)
                trace.activations[block] = since = position if position < timeline.length else block.born
                trace.gradients.append((block.device, (since, None, block.nbytes)))
