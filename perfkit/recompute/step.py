"""One training step under a tape, a meter, both or neither."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from perfkit.core.interrupts import uninterrupted
from perfkit.core.optimizers import weights_of
from perfkit.measure.memory import AllocationTrace, MemoryMeter
from perfkit.recompute.compiler_budget import compiler_budget
from perfkit.recompute.recording import TapeRecorder, before_unrecorded_step
from perfkit.recompute.tape import Tape


class RecordedStep:
    """A context around one step's forward and backward. Afterwards, `allocations` holds what it allocated."""

    def __init__(
        self,
        tape: Tape | None = None,
        meter: MemoryMeter | None = None,
        compiler: float | None = None,
    ) -> None:
        self.tape = tape
        self.recording = None if tape is None else TapeRecorder(tape)
        self.returned_bytes = Counter[str]()  # on each device, where a dry run has looked
        self.allocations: AllocationTrace | None = None
        self.unreported: set[str] = set()  # devices whose allocations could not be seen
        self._meter, self._compiler = meter, compiler
        self._open = ExitStack()

    @property
    def kind(self) -> type:
        return type(self.tape)

    def measured_by(self, meter: MemoryMeter | None) -> RecordedStep:
        self._meter = meter
        return self

    def __enter__(self) -> RecordedStep:
        with ExitStack() as stack:
            self._start(stack)
            self._open = stack.pop_all()
        return self

    def _start(self, stack: ExitStack) -> None:
        with uninterrupted():
            if self._compiler is not None:
                stack.enter_context(compiler_budget(self._compiler))
            if self._meter is not None and self._meter.start():
                stack.callback(self._read_meter, self._meter)
            if self.recording is not None:
                stack.callback(self.recording.stop)
                self.recording.start()
            else:
                before_unrecorded_step()

    def __exit__(self, *exception: object) -> None:
        with uninterrupted():
            self._open.close()

    def _read_meter(self, meter: MemoryMeter) -> None:
        allocations = meter.stop_for_trace()
        self.allocations = allocations if allocations.is_complete else None
        self.unreported = allocations.unreported

    @contextmanager
    def optimizer_step(self) -> Iterator[None]:
        """Pauses recording for an optimizer that steps inside the step, under manual optimization."""
        with ExitStack() as stack:
            if self.recording is not None:
                stack.enter_context(self.recording.switched(on=False))
            if self._meter is not None:
                stack.callback(self._meter.end_optimizer)
            yield

    @contextmanager
    def closure(self, optimizer: Optimizer) -> Iterator[None]:
        """Resumes recording for the user's closure, which runs before the weights change."""
        with ExitStack() as stack:
            if self._meter is not None:
                self._meter.end_optimizer()
                stack.callback(self._meter.begin_optimizer)
            if self.recording is not None:
                stack.enter_context(self.recording.switched(on=True))
            yield
        if self.tape is not None:
            self.tape.before_optimizer(weights_of(optimizer))
