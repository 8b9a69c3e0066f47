"""One batch with and without the plan: what differs, what is saved and what it costs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.errors import PerfkitError
from perfkit.formats.sizes import format_size
from perfkit.memory.controller import Controller
from perfkit.memory.techniques.applied import AppliedMix
from perfkit.recompute.step import RecordedStep
from perfkit.trainer.batches import loss_of
from perfkit.trainer.dry_run import DryRun, StepResults

_TIMED_PAIRS = 3
_MOST_PLANNING_STEPS = 6


@dataclass(frozen=True)
class Verification:
    """What `verify=True` found."""

    output_difference: float
    gradient_difference: float
    plain_bytes: int
    planned_bytes: int
    plain_ms: float
    planned_ms: float
    solve_seconds: float

    def metrics(self) -> dict[str, float]:
        figures = {
            "verify/output_difference": self.output_difference,
            "verify/gradient_difference": self.gradient_difference,
            "verify/time_overhead": self.planned_ms / self.plain_ms - 1,
            "verify/solve_s": self.solve_seconds,
        }
        if self.plain_bytes:
            figures["verify/memory_cut"] = 1 - self.planned_bytes / self.plain_bytes
        return figures

    def __str__(self) -> str:
        figures = self.metrics()
        memory = "not measured: another profiler is in use, or the device reports no allocations"
        if self.plain_bytes:
            sizes = f"{format_size(self.plain_bytes)} to {format_size(self.planned_bytes)}"
            memory = f"{figures['verify/memory_cut']:.1%} (activation peak from {sizes})"
        return (
            f"Largest output difference:   {self.output_difference:g}\n"
            f"Largest gradient difference: {self.gradient_difference:g}\n"
            f"Memory cut:                  {memory}\n"
            f"Time overhead:               {figures['verify/time_overhead']:+.1%} "
            f"(forward and backward from {self.plain_ms:.1f} ms to {self.planned_ms:.1f} ms)\n"
            f"Solve time:                  {self.solve_seconds:.2f} s"
        )


class MixDryRun(DryRun):
    """A dry run under a mix's tiled loss and micro-batches, which keeps its gradients."""

    def __init__(
        self, trainer: Any, args: tuple[Any, ...], applied: AppliedMix, controller: Controller
    ) -> None:
        super().__init__(trainer, args[0], args)
        self._applied, self._controller = applied, controller
        self.has_microbatches = applied.runner is not None

    def forward_and_backward(self, *, keeps_outputs: bool) -> Any:
        if not self.has_microbatches:
            with self._applied.forward():
                return super().forward_and_backward(keeps_outputs=keeps_outputs)
        with self._trainer.precision_plugin.train_step_context():
            output = self._applied.in_microbatches(self._model.training_step, self._args, self._controller)
        if (loss := loss_of(output)) is not None:
            loss.backward()
        return output


def verify(controller: Controller, dry_run: DryRun, under_mix: MixDryRun | None = None) -> Verification:
    """Compares the step with and without the plan. It plans first, on dry runs, as training would."""
    if reason := dry_run.unsupported_reason():
        raise PerfkitError(f"verify=True cannot run a step and undo it, because {reason}. Leave it out.")

    def planned_step() -> RecordedStep:
        return (
            controller.step() if under_mix and under_mix.has_microbatches else controller.begin(dry_run.batch)
        )

    for _ in range(0 if under_mix else _MOST_PLANNING_STEPS):
        controller.finish(dry_run.run(planned_step))
        if not dry_run.max_over_ranks(float(controller.is_planning)):
            break

    plain_step = controller.step

    def run_of(make_step: Callable[[], RecordedStep]) -> DryRun:
        return under_mix if under_mix and make_step is planned_step else dry_run

    def measured(make_step: Callable[[], RecordedStep], outcome: StepResults) -> int:
        meter = controller.meter()
        allocations = run_of(make_step).run(lambda: make_step().measured_by(meter), outcome).allocations
        return max(allocations.reading().activation_bytes.values(), default=0) if allocations else 0

    plain, planned = StepResults(), StepResults()
    try:
        plain_bytes = measured(plain_step, plain)
    except OOM_TYPES as error:
        if not is_out_of_memory(error):
            raise
        raise PerfkitError(
            "verify=True needs the step to fit in memory without recompute too, and it does not. "
            "Verify on a smaller batch, then train without verify=True."
        ) from None
    planned_bytes = measured(planned_step, planned)

    def timed(make_step: Callable[[], RecordedStep]) -> float:
        run_of(make_step).run(make_step)
        return run_of(make_step).ms

    pairs = [(timed(plain_step), timed(planned_step)) for _ in range(_TIMED_PAIRS)]
    plain_ms = statistics.median(plain_ms for plain_ms, _ in pairs)
    return Verification(
        _largest_difference(plain.outputs, planned.outputs),
        _largest_difference(plain.gradients, planned.gradients),
        plain_bytes if controller.replanner.compiler_budget is None else controller.cache.traces.plain_bytes,
        planned_bytes,
        plain_ms,
        plain_ms * statistics.median(planned_ms / plain_ms for plain_ms, planned_ms in pairs),
        controller.replanner.solve_seconds,
    )


def _largest_difference(first: list[Tensor], second: list[Tensor]) -> float:
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return math.inf
    largest = 0.0
    for a, b in ((a.to_dense(), b.to_dense()) for a, b in zip(first, second, strict=True)):
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if differs.any():
            gaps = (a[differs] * 1.0 - b[differs] * 1.0).abs().nan_to_num(math.inf, math.inf)
            largest = max(largest, gaps.max().item())
    return largest
