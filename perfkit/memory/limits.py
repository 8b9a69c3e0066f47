"""Turns a budget into the planner's limits, and judges a plan against it."""

from __future__ import annotations

from dataclasses import dataclass

from perfkit.errors import BudgetError
from perfkit.memory.budget import Budget, MemoryHeadroom
from perfkit.memory.plan_cache import Traces
from perfkit.recompute.planning.planner import Planner, Solution

# A real step also holds Lightning's scalars, and the copy of the random state that lets it run again.
_UNTRACED_BYTES = 6 * 2**10


@dataclass(frozen=True)
class StepLimits:
    """The limits of a whole step, which has its devices' memory to itself."""

    budget: Budget
    insists_on_share: bool = True  # Not in the trials of Lightning's Tuner, whose batches are not the user's.
    insists_on_margin: bool = False  # In its search for a batch size, which must also fit in the next run.

    def for_planner(self, planner: Planner, room: MemoryHeadroom, traces: Traces) -> list[int]:
        """Returns the activation bytes that each of the planner's devices may hold."""
        limits = room.limits(planner.graph.devices, _plain_bytes(planner, traces))
        unseen = traces.error_bytes + (0 if self.budget.max_bytes is None else _UNTRACED_BYTES)
        return [limit - unseen for limit in limits]

    def error(
        self, planner: Planner, solution: Solution, room: MemoryHeadroom, traces: Traces
    ) -> BudgetError | None:
        """Returns why the solution misses the budget, or None if it meets it."""
        peaks = {device: n + traces.error_bytes for device, n in planner.device_peaks(solution).items()}
        if device := room.overfull_device(peaks):
            return room.whole_peak_error(device, peaks.get(device, 0))
        if self.insists_on_margin and room.leaves_no_margin(peaks):
            plain_peaks = planner.device_peaks(planner.plain)
            if device := room.overfull_device(plain_peaks):  # Never refuse what would train without a plan.
                return room.whole_peak_error(device, peaks.get(device, 0))
        plain_bytes, share, peak = _plain_bytes(planner, traces), self.budget.share, max(peaks.values())
        if self.insists_on_share and share is not None and share < 1 and peak > share * plain_bytes:
            return room.share_error(peak, plain_bytes)
        return None


@dataclass(frozen=True)
class StageLimits(StepLimits):
    """The limits of one micro-batch in a pipeline stage, whose rank holds `in_flight` of them at once."""

    in_flight: int = 1
    fixed_bytes: int = 0  # that the rank holds beside them

    def for_planner(self, planner: Planner, room: MemoryHeadroom, traces: Traces) -> list[int]:
        limits = super().for_planner(planner, room, traces)
        if (share := self.budget.share or 1) < 1:
            # The share is one of the rank's peak, of which a plan shrinks only a part.
            plain = _plain_bytes(planner, traces) + (self.in_flight - 1) * planner.kept_bytes(planner.plain)
            allowed = share * plain - (1 - share) * self.fixed_bytes
            limits = [min(limit, max(0, int(allowed / self.in_flight))) for limit in limits]
        if self.budget.max_bytes is None and not self.budget.fits_available_memory:
            return limits
        whole = room.for_activations(planner.graph.devices)
        return [min(limit, size // self.in_flight) for limit, size in zip(limits, whole, strict=True)]

    def error(
        self, planner: Planner, solution: Solution, room: MemoryHeadroom, traces: Traces
    ) -> BudgetError | None:
        waiting = (self.in_flight - 1) * planner.kept_bytes(solution)
        peaks = {device: peak + waiting for device, peak in planner.device_peaks(solution).items()}
        if device := room.overfull_device(peaks):
            return room.whole_peak_error(device, peaks.get(device, 0))
        return super().error(planner, solution, room, traces)


def _plain_bytes(planner: Planner, traces: Traces) -> int:
    return max(traces.plain_bytes, planner.plain.activation_bytes)
