"""Brings the simulator into line with measured steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from perfkit.formats.device_graph import GB
from perfkit.placement.planning.problem import PlacementProblem

# How far each kind of figure is usually off, as the deviation of its logarithm.
_STEP, _ALL, _DEVICE, _LINKS, _OVERHEAD = 0.03, 4.0, 0.3, 1.0, 1.5
_USUAL_OVERHEAD = 0.1  # of a step: the optimizer and the host's own work

Placement = Mapping[str, int]


@dataclass(frozen=True)
class CorrectedProblem:
    """A placement problem whose times have been fitted to measured steps."""

    problem: PlacementProblem
    overhead_ms: float = 0.0  # in every step, wherever the layers are

    def step_ms(self, placement: Placement) -> float:
        return self.problem.simulate(placement).makespan_ms + self.overhead_ms


def with_measured_times(
    problem: PlacementProblem, timed: Sequence[tuple[Placement, float]]
) -> CorrectedProblem:
    """Fits a speed factor for each device, one for the links, and a fixed overhead, to measured steps."""
    if not timed:
        return CorrectedProblem(problem)
    shares = np.array([_time_by_resource(problem, placement) for placement, _ in timed])
    measured = np.array([ms for _, ms in timed])
    deviations = np.array([_ALL, _OVERHEAD, *[_DEVICE] * (shares.shape[1] - 1), _LINKS])

    def unpack(logs: np.ndarray) -> tuple[np.ndarray, float]:
        return np.exp(logs[0] + logs[2:]), float(np.exp(logs[1]) * _USUAL_OVERHEAD * measured.min())

    def misfit(logs: np.ndarray) -> np.ndarray:
        factors, overhead = unpack(logs)
        return np.concatenate([np.log((shares @ factors + overhead) / measured) / _STEP, logs / deviations])

    # The loss is gentle on outliers, such as the one device that another job has slowed.
    factors, overhead = unpack(least_squares(misfit, np.zeros(len(deviations)), loss="soft_l1").x)
    channels = [
        channel.model_copy(
            update={
                "bandwidth": channel.bandwidth / factors[-1],
                "latency_ms": channel.latency_ms * factors[-1],
            }
        )
        for channel in problem.hardware.comm_channels
    ]
    graph = replace(problem.graph, times_ms=problem.graph.times_ms * factors[:-1])
    hardware = problem.hardware.model_copy(update={"comm_channels": channels})
    return CorrectedProblem(replace(problem, graph=graph, hardware=hardware), overhead)


def _time_by_resource(problem: PlacementProblem, placement: Placement) -> np.ndarray:
    """Returns the makespan, divided among the devices and, last, the links."""
    outcome, busy = problem.simulate(placement), np.zeros(len(problem.hardware.devices) + 1)
    for span in outcome.spans:
        busy[span.device if span.channel is None else -1] += span.end_ms - span.start_ms
    return busy * outcome.makespan_ms / (busy.sum() or 1)


def with_proven_room(
    problem: PlacementProblem, fitted: Sequence[Placement], failed: Sequence[Placement]
) -> PlacementProblem:
    """Corrects each device's capacity from placements that fitted, and from ones that ran out of memory.

    A failure is blamed on the device that was fullest.
    """
    proven = np.zeros(len(problem.hardware.devices))
    for placement in fitted:
        proven = np.maximum(proven, problem.simulate(placement).peak_bytes)
    room = np.maximum(problem.simulator.capacity, proven + 1)
    for placement in failed:
        peaks = np.array(problem.simulate(placement).peak_bytes)
        blamed = np.argmax(np.where(peaks > proven, peaks / room, 0))
        if peaks[blamed] > proven[blamed]:
            room[blamed] = min(room[blamed], (peaks[blamed] + proven[blamed]) / 2 + 1)
    devices = [
        device.model_copy(update={"memory": nbytes / GB})
        for device, nbytes in zip(problem.hardware.devices, room.tolist(), strict=True)
    ]
    return replace(problem, hardware=problem.hardware.model_copy(update={"devices": devices}))
