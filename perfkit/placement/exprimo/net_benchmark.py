"""Real training steps of an Exprimo net, as an evaluator for a search."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from perfkit.core.devices import parse_device
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import GB
from perfkit.formats.placement_plan import ROOT
from perfkit.formats.run_config import BenchmarkOptions
from perfkit.measure.memory import MemoryMeter
from perfkit.measure.timing import time_calls
from perfkit.placement.assignment import assign
from perfkit.placement.exprimo.net import Devices, Net
from perfkit.placement.exprimo.net_graph import placed_net
from perfkit.placement.exprimo.net_model import NetModel
from perfkit.placement.placed_model import PlacedModel
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.simulator.simulator import MISSING_LINK_MS, Scores

OUT_OF_MEMORY_BYTES = float(GB)  # How much was missing is not known, so it counts as this.


class NetBenchmark:
    """Scores placements of a net by timing real training steps."""

    def __init__(self, problem: PlacementProblem, net: Net, options: BenchmarkOptions, source: str) -> None:
        self._problem, self._net, self._options = problem, net, options
        given = options.device_map
        names = dict(enumerate(given)) if isinstance(given, list) else given
        purpose = f"{source}: benchmarking_function.device_map"
        self._devices: dict[Any, torch.device] = {}
        for index in problem.space.allowed.tolist():
            if names is not None and index not in names:
                raise PerfkitError(f"{purpose}: it has no entry for device {index}. Add one.")
            name = names[index] if names is not None else f"cuda:{index - 1}" if index else "cpu"
            self._devices[index] = parse_device(name, f"{purpose}, for device {index}")

    def __call__(self, rows: np.ndarray, cutoffs_ms: np.ndarray | None = None) -> Scores:
        """Measures each row. One that needs a missing link keeps its simulated score, which rules it out."""
        scores = self._problem.evaluate(rows)
        for at, row in enumerate(rows):
            if scores.ms[at] < MISSING_LINK_MS:
                scores.ms[at], scores.overflow_bytes[at] = self.measure(self._problem.placement_of(row))
        return scores

    def measure(self, placement: Mapping[str, Devices]) -> tuple[float, float]:
        """Returns the mean milliseconds of a step, and the bytes over the memory limit."""
        try:
            times, overflow = self.time_steps(placement)
        except OOM_TYPES as error:
            if not is_out_of_memory(error):
                raise
            return 0.0, OUT_OF_MEMORY_BYTES
        return statistics.fmean(times), overflow

    def time_steps(self, placement: Mapping[str, Devices]) -> tuple[list[float], float]:
        options = self._options
        model = NetModel(placed_net(self._net, placement), self._problem.options.batch_size)
        mapping = {f"layers.{at}": self._devices[layer.device] for at, layer in enumerate(model.order)}
        assignment = assign(model, mapping | {ROOT: mapping["layers.0"]}, mapping["layers.0"])
        optimizer = torch.optim.SGD([{"params": list(model.parameters())}], lr=options.lr)
        placed = PlacedModel(model)
        try:
            placed.apply(assignment)
            batch = {name: inputs.to(assignment.root_device) for name, inputs in model.random_batch().items()}

            def step() -> None:
                loss = model(batch)
                optimizer.zero_grad()
                if loss.requires_grad:
                    loss.backward()
                optimizer.step()

            times = [
                time_calls(step, assignment.devices).ms for _ in range(options.drop_batches + options.batches)
            ]
            peaks: dict[str, int] = {}
            if options.gpu_memory_limit and (meter := MemoryMeter(model, [optimizer], batch)).start():
                try:
                    step()
                finally:
                    peaks = meter.stop().peak_bytes
        finally:
            placed.release()
        limit = (options.gpu_memory_limit or 0) * GB
        return times[options.drop_batches :], sum(max(0, n - limit) for at, n in peaks.items() if at != "cpu")
