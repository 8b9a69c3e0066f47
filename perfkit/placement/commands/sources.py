"""Turns the first argument of `place` and `simulate` into a problem."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.files import format_of, parse_json, read_json
from perfkit.formats.graph import StepGraph
from perfkit.formats.sizes import parse_share
from perfkit.placement.exprimo.net import Net
from perfkit.placement.exprimo.run_config import RunConfig
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.step_graph import graph_of_step


@dataclass(frozen=True)
class ProblemSource:
    """A placement problem, with the config and the traced step that it came from."""

    config: RunConfig
    problem: PlacementProblem
    step: StepGraph | None  # for a real model


def load_source(
    name: str, device_graph: Path | None, batch_size: int | None, budget: str | None
) -> ProblemSource:
    """Loads a run config, a net, a traced graph (a path or a runs:/ URI) or a MODEL, by its name."""
    config, data, where = RunConfig(name), _read(name), name
    is_model = data is _A_MODEL
    if not is_model and not format_of(data) and not (isinstance(data, dict) and "layers" in data):
        config = RunConfig.from_data(data, name)
        data, where = read_json(config.net_path or name), str(config.net_path)
    hardware_path = device_graph or config.device_graph_path
    if hardware_path is None:
        raise PerfkitError(f"{name} is not a run config, so it lists no devices. Add --device-graph FILE.")
    hardware = DeviceGraph.load(hardware_path)

    changes: dict[str, Any] = {"checkpoint_budget": parse_share(budget, "--budget")} if budget else {}
    if batch_size is not None and batch_size < 1:
        raise PerfkitError(f"--batch-size is {batch_size}. Give 1 or more.")
    if not is_model and not format_of(data):
        options = config.simulator.model_copy(
            update=changes | ({"batch_size": batch_size} if batch_size else {})
        )
        problem = PlacementProblem.of_net(Net.from_data(data, where), hardware, options, config.shared)
        return ProblemSource(replace(config, simulator=options), problem, None)

    if not is_model and (batch_size or "batch_size" in config.simulator.model_fields_set):
        raise PerfkitError(
            f"{where} was traced with a fixed batch size. Leave the batch size out, or trace again."
        )
    step = _trace(name, batch_size) if is_model else StepGraph.from_data(data, where)
    options = config.simulator.model_copy(update=changes)
    problem = PlacementProblem(graph_of_step(step, hardware, options), hardware, options, config.shared)
    return ProblemSource(replace(config, simulator=options), problem, step)


_A_MODEL = object()


def _read(name: str) -> Any:
    if name.strip().lower().startswith("runs:"):
        from perfkit.plans import download

        return parse_json(download(name.strip()), name)
    looks_like_a_file = name.lower().endswith(".json") or "/" in name or os.sep in name
    return read_json(name) if looks_like_a_file or os.path.isfile(name) else _A_MODEL


def _trace(name: str, batch_size: int | None) -> StepGraph:
    from perfkit.recompute.model_tracing import trace_model  # Only this needs torch.

    return trace_model(name, batch_size)
