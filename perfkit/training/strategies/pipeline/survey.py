"""What the ranks learn together from the first batch: the step's outline, its cautions and its costs."""

from __future__ import annotations

import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from perfkit._torch import compiler
from perfkit._torch.modules import BUFFERS, NormWithStatistics
from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import Channel
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import free_bytes, standing_costs, usable_bytes
from perfkit.measure.timing import time_calls
from perfkit.measure.tracer import trace_step
from perfkit.patches import Patches
from perfkit.planning.pipeline.outline import Call, Outline, Position, WeightInfo
from perfkit.runtime.pipeline.microbatches import Microbatch
from perfkit.runtime.pipeline.run import Model
from perfkit.runtime.pipeline.skeleton import Spec, fresh_copy
from perfkit.runtime.pipeline.state import Change, Path, State
from perfkit.runtime.pipeline.units import is_metric
from perfkit.runtime.random_state import without_cudnn_dropout
from perfkit.runtime.tensors import tensors_in
from perfkit.runtime.untouched import snapshot
from perfkit.training.strategies.pipeline import cautions
from perfkit.training.strategies.pipeline.batch_step import loss_of
from perfkit.training.strategies.pipeline.probe import Inspection, Probe

if TYPE_CHECKING:
    from perfkit.planning.pipeline.costs import Machine, PipelineCosts
    from perfkit.training.strategies.pipeline.session import Pipeline

_TIMED_RUNS = 3
_ALIKE = 1.3  # Ranks whose speeds differ by less are taken to differ by noise.
_SAMPLE_BYTES = 4 * MIB
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5}
_HALF_TOLERANCE = 2e-2
_REDUCED_TOLERANCE = {"tf32": 5e-3, "bf16": _HALF_TOLERANCE}  # where float32 kernels round their operands


@dataclass
class Findings:
    outline: Outline
    held: dict[Call, tuple[int, frozenset[int]]]
    written_state: set[Path]
    renewed_buffers: list[str]  # that the step both writes and saves for backward
    writes_parameters: bool
    unit_attributes: list[tuple[str, str, str]]  # that the step writes: the unit, its module, the attribute
    cautions: list[str] = field(default_factory=list)


@contextmanager
def _without_trace(pipeline: Pipeline) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(pipeline.weights.lending(copies=True))
        stack.enter_context(without_cudnn_dropout(pipeline.module))
        stack.enter_context(snapshot(pipeline.module))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if compiler.is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        patches = Patches()
        stack.callback(patches.undo)
        patches.wrap(pipeline.module, "log", lambda *_, **__: None)
        stack.enter_context(pipeline.in_step())
        stack.enter_context(torch.enable_grad())
        yield


def _step(pipeline: Pipeline, batch: Any) -> Callable[[], Any]:
    copy = fresh_copy(batch)
    return lambda: pipeline.module.training_step(copy, *pipeline.other_arguments())


def inspect_step(pipeline: Pipeline, batch: Any, pieces: list[Microbatch]) -> Findings:
    model, targets = pipeline.model_view(), cautions.TargetCounts()
    with _without_trace(pipeline):
        inspection = Inspection(model, pipeline.weights)
        state = State(dict(pipeline.module.named_modules()), None, restorable=False)
        loss_of(inspection.run(_step(pipeline, pieces[0].batch)))
        changes = state.changes()
    if not inspection.positions[0].call[0]:
        raise PerfkitError(
            f"training_step calls no module of {type(pipeline.module).__name__} that holds a weight, so "
            "there is nothing to cut. Call modules as `module(x)`, and not as `module.forward(x)`."
        )
    weights = {
        weight.name: WeightInfo(weight.spec.shape, weight.nbytes, weight.parameter.requires_grad, False)
        for weight in pipeline.weights
    }
    for name, buffer in model.weights.items():
        weights.setdefault(name, WeightInfo(tuple(buffer.shape), buffer.nbytes, False, True))
    own = {
        name: [model.names[id(tensor)] for tensor in (*unit.parameters(), *unit.buffers())]
        for name, unit in model.units.items()
    }
    outline = Outline(type(pipeline.module).__name__, inspection.positions, weights, own)
    norms = tuple(f"{n}." for n, m in model.modules.items() if isinstance(m, NormWithStatistics))
    metrics = tuple(f"{name}." for name, module in model.modules.items() if is_metric(module))
    written = {change.name for change in changes} | inspection.written
    written = {name for name in written if not name.startswith(norms + metrics)}
    in_glue = [change for change in changes if change.kind == "fill" and change.holder[0] in pipeline.glue]
    may_be_saved = inspection.saved_buffers | {change.name for change in in_glue}
    findings = Findings(
        outline,
        {position.call: position.held for position in outline.positions},
        {(*change.holder, change.key) for change in in_glue},
        sorted(written & may_be_saved & dict(pipeline.module.named_buffers()).keys()),
        any(not weights[name].is_buffer for name in inspection.written),
        _unit_attributes(model, changes),
    )
    if pipeline.request.microbatches > 1:
        findings.cautions += [cautions.writes(sorted(written))] if written else []
        if inspection.normalises_batch is not None:
            findings.cautions.append(cautions.normalised(inspection.normalises_batch))
    if len(pieces) > 1 and not _is_mean_of_parts(pipeline, batch, pieces, targets):
        findings.cautions.append(cautions.TOKENS if targets.differ() else cautions.COUPLED)
    return findings


def _unit_attributes(model: Model, changes: list[Change]) -> list[tuple[str, str, str]]:
    unit_of = {inner: name for name, unit in model.units.items() for inner in unit.modules()}
    places = {(*change.holder, change.key)[:2] for change in changes}
    return sorted(
        (unit_of[model.modules[path]], path, attribute)
        for path, attribute in places
        if model.modules[path] in unit_of and attribute != BUFFERS
    )


def _is_mean_of_parts(
    pipeline: Pipeline, batch: Any, pieces: list[Microbatch], targets: cautions.TargetCounts
) -> bool:
    """With dropout off and batch norm's statistics fixed, the loss should be a function of the batch."""
    model = pipeline.model_view()
    indices = {id(piece.batch): index for index, piece in enumerate(pieces)}

    def loss_on(part: Any) -> float | None:
        with _without_trace(pipeline), torch.no_grad():
            for module in list(model.modules.values())[1:]:
                module.training = False  # The snapshot puts it back.
            probe, before = Probe(model, pipeline.weights), model.randomness.of_all()
            if (index := indices.get(id(part))) is not None:
                probe.on_op = targets.watcher(index, pieces[index].samples)
            try:
                loss = loss_of(probe.run(_step(pipeline, part)))
            except (ValueError, TypeError, KeyError, AttributeError, AssertionError, PerfkitError):
                loss = None  # The model does something else when it is not training.
            value = None if loss is None or model.randomness.of_all() != before else float(loss)
        return pipeline.wire.broadcast(value, 0)

    dtypes = {weight.spec.dtype for weight in pipeline.weights if weight.spec.dtype.is_floating_point}
    tolerance = max((_TOLERANCE.get(dtype, _HALF_TOLERANCE) for dtype in dtypes), default=0.0)
    if torch.float32 in dtypes:
        modes = _float32_modes(pipeline.wire.device)
        tolerance = max(tolerance, *(_REDUCED_TOLERANCE.get(mode, 0.0) for mode in modes))
    if "mixed" in pipeline.trainer.precision:
        tolerance = _HALF_TOLERANCE
    return cautions.is_mean_of_parts(loss_on, batch, pieces, max(tolerance, _TOLERANCE[torch.float32] / 10))


def _float32_modes(device: torch.device) -> list[str]:
    """How products, convolutions and RNNs compute. cuDNN uses TF32 by default."""
    backends: Any = torch.backends
    library = backends.cudnn if device.type == "cuda" else backends.mkldnn
    products = backends.cuda.matmul if device.type == "cuda" else library.matmul
    return [kind.fp32_precision for kind in (products, library.conv, library.rnn)]


def measure_costs(pipeline: Pipeline, piece: Microbatch) -> PipelineCosts:
    from perfkit.planning.pipeline.costs import PipelineCosts  # numba is slow to import

    outline, model = pipeline.findings.outline, pipeline.model_view()
    runs = []
    for _ in range(_TIMED_RUNS):
        with _without_trace(pipeline):
            probe = Probe(model, pipeline.weights, timed=True)
            probe.run(_step(pipeline, piece.batch))
        times = {position.call: (position.forward_ms, position.backward_ms) for position in probe.positions}
        runs.append([times.get(position.call, (0.0, 0.0)) for position in outline.positions])
    own = _evened_out(np.min(runs, axis=0).T, outline.positions)
    everyones = np.array(pipeline.wire.everyones(own))
    totals = everyones.sum(axis=(1, 2))
    alike = (totals < _ALIKE * np.median(totals)) & (totals * _ALIKE > np.median(totals))
    if alike.any():
        everyones[alike] = everyones[alike].mean(axis=0)
    share = None if pipeline.recompute is None else pipeline.recompute.share
    if share is not None:
        _find_drops(pipeline, piece)
    return PipelineCosts(
        outline, everyones.transpose(1, 0, 2), pipeline.stages.orders(), _machine(pipeline), share
    )


def _evened_out(times: np.ndarray, positions: list[Position]) -> np.ndarray:
    """Blocks that do the same work take their median, unless the glue after one makes it stand out."""
    groups = defaultdict(list)
    for at, position in enumerate(positions):
        groups[position.likeness, position.saved_bytes].append(at)
    for members in groups.values():
        usual = np.median(times[:, members], axis=1, keepdims=True)
        times[:, members] = np.where(times[:, members] < 2 * usual, usual, times[:, members])
    return times


def _find_drops(pipeline: Pipeline, piece: Microbatch) -> None:
    """Traces one of each kind of unit, for what recomputing each of its saved values frees and costs."""
    known: dict[object, list[tuple[int, float]]] = {}

    def trace(position: Position, unit: nn.Module, args: Any, kwargs: Any) -> None:
        if position.likeness in known:
            return
        inputs = fresh_copy((args, kwargs))

        def forward() -> torch.Tensor:
            outputs = [
                tensor.sum() for tensor in tensors_in(unit(*inputs[0], **inputs[1])) if tensor.requires_grad
            ]
            return sum(outputs, torch.zeros((), requires_grad=True))

        graph = trace_step(unit, forward, inputs)
        saved = (
            graph.values[at] for at in {moment.subject for moment in graph.moments if moment.event == "save"}
        )
        known[position.likeness] = [
            (value.nbytes - value.replay.residue_bytes, value.replay.ms + value.replay.prepare_ms)
            for value in saved
            if value.replay and value.nbytes > value.replay.residue_bytes
        ]

    with _without_trace(pipeline):
        probe = Probe(pipeline.model_view(), pipeline.weights)
        probe.before_unit = trace
        probe.run(_step(pipeline, piece.batch))
    known = pipeline.wire.broadcast(known, 0)
    for position in pipeline.findings.outline.positions:
        position.drops = known.get(position.likeness, [])


def _machine(pipeline: Pipeline) -> Machine:
    from perfkit.planning.pipeline.costs import Machine

    wire, trainer = pipeline.wire, pipeline.trainer
    device = str(wire.device) if wire.device.type == "cuda" else "cpu"
    standing = standing_costs(pipeline.module, trainer.optimizers, has_buckets=False)
    capacity = standing.present[device] + usable_bytes(device, free_bytes(device, pipeline.processes_here))
    if pipeline.recompute is not None and pipeline.recompute.max_bytes is not None:
        capacity = pipeline.recompute.max_bytes
    sample = torch.ones(_SAMPLE_BYTES // 4, dtype=torch.float32, device=wire.device)

    def least_ms(action: Callable[[], object]) -> float:
        return min(time_calls(action, [wire.device]).ms for _ in range(_TIMED_RUNS))

    def there_and_back(tensor: torch.Tensor) -> None:
        for source in (0, wire.size - 1):
            wire.share(tensor if source == wire.rank else None, Spec.of(tensor), source)

    latency_ms, whole_ms = (least_ms(partial(there_and_back, tensor)) / 2 for tensor in (sample[:1], sample))
    pass_ms = least_ms(lambda: sample + sample)
    rows = wire.everyones(
        (int(capacity), standing.state_share, pass_ms / _SAMPLE_BYTES, latency_ms, whole_ms)
    )
    capacities, shares, passes, latencies, wholes = zip(*rows, strict=True)
    seconds = max(max(wholes) - max(latencies), max(wholes) / 10) / 1000
    link = Channel(bandwidth=8 * _SAMPLE_BYTES / 2**30 / seconds, latency_ms=2 * statistics.median(latencies))
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    at_once = any(
        not group.get("fused") and (device != "cpu" if group.get("foreach") is None else group["foreach"])
        for group in groups
    )
    # An optimizer passes over the weights once, and about three times more for each tensor of state.
    updates = [ms * (1 + 3 * max(shares)) for ms in passes]
    return Machine(list(capacities), updates, link, max(shares), at_once)
