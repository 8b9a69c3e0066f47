"""Notes what a tiled loss does in a traced step, from which plain training's memory follows."""

from __future__ import annotations

import numpy as np

from perfkit.formats.memory_plan import TiledLoss
from perfkit.memory.step_trace import LossMemory, StepTrace, moment_starts
from perfkit.memory.techniques.tiled_loss.projections import deferring
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tracer import TracingTape


class LossObserver:
    """`projections` is the context for the step's forward pass, if it has a tiled loss."""

    def __init__(self, step: RecordedStep, loss: TiledLoss | None) -> None:
        self._step, self._tape = step, step.tape if isinstance(step.tape, TracingTape) else None
        self._changes: list[tuple[int, str, int]] = []  # the mark, the device and the bytes
        self._is_fused = loss is not None and loss.fused
        self.projections = deferring(loss, None if self._tape is None else self._note)

    def _note(self, device: str, change: int) -> None:
        assert self._tape is not None
        self._tape.note("other")
        self._changes.append((self._tape.log.events[-1][2], device, change))

    def add_to(self, trace: StepTrace) -> None:
        allocations = self._step.allocations
        if self.projections is None or self._tape is None or allocations is None:
            return
        tiling, timeline = self.projections.tiling, allocations.timeline
        starts = moment_starts(self._tape.log, allocations)
        untiled, logits = np.zeros_like(trace.accumulated), np.zeros_like(trace.accumulated)
        for column, device in enumerate(trace.graph.devices):
            own = ((timeline.marks[mark], None, n) for mark, where, n in self._changes if where == device)
            untiled[:, column] = np.maximum.reduceat(timeline.levels(own), starts)
            one_copy = sum(each.nbytes for each in tiling.logits if each.device == device)
            logits[:, column] = (untiled[:, column] > 0) * one_copy
        projected = [each for each in tiling.logits if each.rows_computed]
        ms = [sum(start.ms_until(end) for start, end in each.timings or ()) for each in projected]
        once = sum(total / each.rows_computed for total, each in zip(ms, projected, strict=True))
        passes = sum(ms) / once if once else 1.0
        in_forward = sum(start.ms_until(end) for start, end in tiling.forward_timings)
        products = passes + 2 if self._is_fused else passes - 1
        trace.loss = LossMemory(
            untiled, logits, once, passes, products, max(0.0, in_forward - products * once)
        )
