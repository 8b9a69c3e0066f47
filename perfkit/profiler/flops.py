"""Counts a step's floating-point operations from the ops and shapes that torch's profiler saw.

`FlopCounterMode` would not do: a dispatch mode changes some results, and stops compiled code.
As is usual, only matrix products, convolutions, attention and recurrent layers count.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from perfkit._torch import profiler
from perfkit.measure.allocations import AllocationLog

Shape = list[int]
# What counts from a mark on. Backward itself records no graph, so an op there that does is recompute.
EVERYTHING, GRADIENTS, NOTHING = "perfkit::everything", "perfkit::gradients", "perfkit::nothing"


def _product(left: Shape, right: Shape) -> int:
    return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)


def _convolution(shapes: list[Shape], values: list[Any]) -> int:
    (batch, _, *sizes), weight = shapes[0], shapes[1]
    if not values[6]:  # A transposed one applies its kernel at each place of its input instead.
        stride, padding, dilation = (each * len(sizes) if len(each) == 1 else each for each in values[3:6])
        sizes = [
            (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
            for size, kernel, step, pad, spread in zip(
                sizes, weight[2:], stride, padding, dilation, strict=True
            )
        ]
    return 2 * batch * math.prod(sizes) * math.prod(weight)


def _convolution_backward(shapes: list[Shape], values: list[Any]) -> int:
    batch, _, *sizes = shapes[1] if values[7] else shapes[0]
    return 2 * batch * math.prod(sizes) * math.prod(shapes[2]) * sum(values[10][:2])


def _attention(query: Shape, key: Shape, value: Shape) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(steps: Shape, weights: Iterable[Shape]) -> int:
    return 2 * math.prod(steps[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _cudnn_recurrent(steps: Shape, settings: list[Any]) -> int:
    """Counts a cuDNN RNN from its settings, since the profiler gives no shapes for a list of weights."""
    mode, hidden, projected, layers, _, _, _, bidirectional = settings[:8]
    gates, output, directions = (1, 1, 4, 3)[mode], projected or hidden, 1 + bidirectional
    inputs = [steps[-1], *[directions * output] * (layers - 1)]
    weights = [shape for size in inputs for shape in ([gates * hidden, size + output], [projected, hidden])]
    return directions * _recurrent(steps, weights)


_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
_FORMULAS: dict[str, Callable[[Any, list[Any]], int]] = {
    f"aten::{name}": formula
    for names, formula in [
        (("mm", "bmm", "mv", "dot", "_scaled_mm", "_int_mm"), lambda shapes, _: _product(*shapes[:2])),
        (
            ("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "_addmm_activation"),
            lambda shapes, _: _product(*shapes[1:3]),
        ),
        (("convolution",), _convolution),
        (("convolution_backward",), _convolution_backward),
        (_ATTENTIONS, lambda shapes, _: _attention(*shapes[:3])),
        ([f"{name}_backward" for name in _ATTENTIONS], lambda shapes, _: 2 * _attention(*shapes[1:4])),
        (("mkldnn_rnn_layer",), lambda shapes, _: _recurrent(shapes[0], shapes[1:3])),
        (("mkldnn_rnn_layer_backward",), lambda shapes, _: 2 * _recurrent(shapes[0], shapes[1:3])),
        (("_cudnn_rnn",), lambda shapes, values: _cudnn_recurrent(shapes[0], values[6:])),
        (("_cudnn_rnn_backward",), lambda shapes, values: 2 * _cudnn_recurrent(shapes[0], values[10:])),
    ]
    for name in names
}
_MARKS = (EVERYTHING, GRADIENTS, NOTHING)


class FlopCount:
    """Counts one step's operations with torch's profiler, so no memory meter can run meanwhile."""

    def __init__(self) -> None:
        self._profile: Any = None

    def start(self) -> bool:
        """Starts counting, or returns False if another profiler runs."""
        log = AllocationLog()  # It knows whether one does, and its first start quietens the profiler.
        if not log.start():
            return False
        log.stop()
        if profiler.is_running():
            return False
        self._profile = torch.autograd.profiler.profile(record_shapes=True).__enter__()
        return True

    def mark(self, counted: str) -> None:
        if self._profile is not None:
            with profiler.named_scope(counted):
                pass

    def abandon(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.__exit__(None, None, None)

    def stop(self) -> int | None:
        profile = self._profile
        self.abandon()
        if profile is None:
            return None
        try:
            return sum(
                _FORMULAS[op.name()](op.shapes(), op.concrete_inputs())
                for op in _counted(profiler.events_of(profile))
            )
        except (ValueError, TypeError, LookupError):  # An operand without a shape, such as a nested tensor.
            return None


def _counted(events: Iterable[Any]) -> list[Any]:
    """Returns the ops that count: of nested ones the outermost, unless it calls itself, as sharded ops do."""
    known = [event for event in events if (name := event.name()) in _FORMULAS or name in _MARKS]
    counted: list[Any] = []
    state = NOTHING
    outermost: dict[int, tuple[Any, int | None]] = {}  # by thread, with its place in `counted`
    for event in sorted(known, key=lambda event: (event.start_ns(), -event.end_ns())):
        outer, place = outermost.get(event.start_thread_id(), (None, None))
        if event.name() in _MARKS:
            state = event.name()
        elif outer is None or event.start_ns() >= outer.end_ns():
            counts = state == EVERYTHING or (state == GRADIENTS and event.sequence_nr() < 0)
            outermost[event.start_thread_id()] = event, len(counted) if counts else None
            counted += [event] * counts
        elif place is not None and event.name() == outer.name():
            counted[place] = event
    return counted


_SHAPES_KEPT, _COUNTS_KEPT, _ANSWERS_KEPT = 32, 8, 4096

_TOLERANCE = 0.03


class BatchShape(NamedTuple):
    """The shapes of a batch's tensors, and its number of samples."""

    shapes: tuple[tuple[int, ...], ...]
    samples: int | None

    def terms(self) -> list[float]:
        """Work for each sample, for each element, and for each pair of a sample's elements (attention)."""
        samples, elements = self.samples or 1, sum(map(math.prod, self.shapes))
        return [samples, elements, elements**2 / samples]


class FlopModel:
    """Predicts a batch's operations from the few batches that were counted.

    A new shape gets a figure only if a formula fits all the counted ones.
    """

    def __init__(self) -> None:
        self._counts: dict[BatchShape, deque[int]] = {}
        self._answers: dict[BatchShape, float | None] = {}

    def add(self, shape: BatchShape, flops: int) -> None:
        counts = self._counts[shape] = self._counts.pop(shape, deque(maxlen=_COUNTS_KEPT))
        counts.append(flops)
        if len(self._counts) > _SHAPES_KEPT:
            del self._counts[next(iter(self._counts))]
        self._answers.clear()

    def flops(self, shape: BatchShape) -> float | None:
        try:
            return self._answers[shape]
        except KeyError:
            if len(self._answers) == _ANSWERS_KEPT:
                self._answers.clear()
        counts = self._counts.get(shape)
        answer = self._answers[shape] = statistics.fmean(counts) if counts else self._predict(shape)
        return answer

    def _predict(self, shape: BatchShape) -> float | None:
        if not self._counts:
            return None
        known = np.array([counted.terms() for counted in self._counts], dtype=float)
        flops = np.array([statistics.fmean(counts) for counts in self._counts.values()])
        scale = known.max(axis=0).clip(min=1)
        known, terms = known / scale, np.array(shape.terms()) / scale
        weights, _, rank, _ = np.linalg.lstsq(known, flops, rcond=1e-9)
        is_spanned = np.allclose(terms @ np.linalg.pinv(known, 1e-9) @ known, terms)
        # Like samples take like work. Any other formula needs a count to spare, which checks it.
        is_checked = len(known) > rank or (rank == 1 and shape.samples is not None)
        fits = np.allclose(known @ weights, flops, rtol=_TOLERANCE)
        return max(0.0, float(terms @ weights)) if is_spanned and is_checked and fits else None
