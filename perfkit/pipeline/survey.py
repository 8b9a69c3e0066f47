"""Finds the structure of the training step, from dry runs that all ranks make together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from perfkit._torch import compiler
from perfkit._torch.modules import BUFFERS, NormWithStatistics
from perfkit.core.trees import shapes_in
from perfkit.distributed.skeleton import fresh_copy
from perfkit.errors import PerfkitError
from perfkit.pipeline import microbatch_warnings
from perfkit.pipeline.planning.call_sequence import Call, CallSequence, WeightInfo
from perfkit.pipeline.probe import Inspection, Probe
from perfkit.pipeline.runtime.executor import ModelView
from perfkit.pipeline.runtime.microbatches import Microbatch
from perfkit.pipeline.runtime.state import Change, Path, State
from perfkit.pipeline.runtime.units import is_metric
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer.batches import loss_of
from perfkit.trainer.dry_run import refuse_if_different, tolerance_for, undone

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-5}
_HALF_TOLERANCE = 2e-2
_REDUCED_TOLERANCE = {"tf32": 5e-3, "bf16": _HALF_TOLERANCE}  # where float32 kernels round their operands


@dataclass
class StepStructure:
    """Where the step can be cut, and what state it writes."""

    input_shapes: list[list[int]]
    calls: CallSequence
    held: dict[Call, tuple[int, frozenset[int]]]
    written_state: set[Path]
    renewed_buffers: list[str]  # that the step both writes and saves for backward
    writes_parameters: bool
    unit_attributes: list[tuple[str, str, str]]  # that the step writes: the unit, its module, the attribute
    warnings: list[str] = field(default_factory=list)


@contextmanager
def dry_run(shared: SharedModel) -> Iterator[None]:
    """Surrounds a run of the step that all ranks make together, on copies of the weights."""
    with ExitStack() as stack:
        stack.enter_context(undone(shared.trainer, None, writes_weights=False))
        stack.enter_context(shared.weights.lending(copies=True))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if compiler.is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(shared.in_step())
        stack.enter_context(torch.enable_grad())
        yield


def step_on(shared: SharedModel, batch: Any, rest: tuple[Any, ...]) -> Callable[[], Any]:
    """Returns a call of `training_step` on a copy of the batch."""
    copy = fresh_copy(batch)
    return lambda: shared.module.training_step(copy, *rest)


def inspect_step(
    shared: SharedModel, batch: Any, pieces: list[Microbatch], rest: tuple[Any, ...], microbatches: int
) -> StepStructure:
    """Returns rank 0's findings on every rank."""
    model, targets = shared.view(), microbatch_warnings.TargetCounts()
    with dry_run(shared):
        inspection = Inspection(model, shared.weights)
        state = State(dict(shared.module.named_modules()), None, restorable=False)
        loss = loss_of(inspection.run(step_on(shared, pieces[0].batch, rest)))
        changes = state.changes()
    _refuse_unless_repeated(shared, loss, step_on(shared, pieces[0].batch, rest))
    if not inspection.positions[0].call[0]:
        raise PerfkitError(
            f"training_step calls no module of {type(shared.module).__name__} that holds a weight, so "
            "there is nothing to cut. Call modules as `module(x)`, and not as `module.forward(x)`."
        )
    weights = {
        weight.name: WeightInfo(weight.spec.shape, weight.nbytes, weight.parameter.requires_grad, False)
        for weight in shared.weights
    }
    for name, buffer in model.weights.items():
        weights.setdefault(name, WeightInfo(tuple(buffer.shape), buffer.nbytes, False, True))
    own = {
        name: [model.names[id(tensor)] for tensor in (*unit.parameters(), *unit.buffers())]
        for name, unit in model.units.items()
    }
    calls = CallSequence(type(shared.module).__name__, inspection.positions, weights, own)
    norms = tuple(f"{n}." for n, m in model.modules.items() if isinstance(m, NormWithStatistics))
    metrics = tuple(f"{name}." for name, module in model.modules.items() if is_metric(module))
    written = {change.name for change in changes} | inspection.written
    written = {name for name in written if not name.startswith(norms + metrics)}
    in_glue = [change for change in changes if change.kind == "fill" and change.holder[0] in shared.glue]
    may_be_saved = inspection.saved_buffers | {change.name for change in in_glue}
    structure = StepStructure(
        shapes_in(batch),
        calls,
        {position.call: position.held for position in calls.positions},
        {(*change.holder, change.key) for change in in_glue},
        sorted(written & may_be_saved & dict(shared.module.named_buffers()).keys()),
        any(not weights[name].is_buffer for name in inspection.written),
        _unit_attributes(model, changes),
    )
    if microbatches > 1:
        structure.warnings += [microbatch_warnings.writes(sorted(written))] if written else []
        if inspection.normalises_batch is not None:
            structure.warnings.append(microbatch_warnings.normalised(inspection.normalises_batch))
    if len(pieces) > 1 and not _is_mean_of_parts(shared, batch, pieces, rest, targets):
        structure.warnings.append(
            microbatch_warnings.TOKENS if targets.differ() else microbatch_warnings.COUPLED
        )
    return shared.group.broadcast(structure, 0)


def _refuse_unless_repeated(shared: SharedModel, first: Tensor | None, step: Callable[[], Any]) -> None:
    with dry_run(shared):
        again = loss_of(Probe(shared.view(), shared.weights).run(step))
    own = [[] if loss is None else [float(loss.detach())] for loss in (first, again)]
    for one, other in shared.group.all_gather_object(own):
        refuse_if_different(one, other, tolerance_for(shared.module))


def _unit_attributes(model: ModelView, changes: list[Change]) -> list[tuple[str, str, str]]:
    unit_of = {inner: name for name, unit in model.units.items() for inner in unit.modules()}
    places = {(*change.holder, change.key)[:2] for change in changes}
    return sorted(
        (unit_of[model.modules[path]], path, attribute)
        for path, attribute in places
        if model.modules[path] in unit_of and attribute != BUFFERS
    )


def _is_mean_of_parts(
    shared: SharedModel,
    batch: Any,
    pieces: list[Microbatch],
    rest: tuple[Any, ...],
    targets: microbatch_warnings.TargetCounts,
) -> bool:
    """With dropout off and batch norm's statistics fixed, the loss should be a function of the batch."""
    model = shared.view()
    indices = {id(piece.batch): index for index, piece in enumerate(pieces)}

    def loss_on(part: Any) -> float | None:
        with dry_run(shared), torch.no_grad():
            for module in list(model.modules.values())[1:]:
                module.training = False  # The snapshot puts it back.
            probe, before = Probe(model, shared.weights), model.randomness.of_all()
            if (index := indices.get(id(part))) is not None:
                probe.on_op = targets.watcher(index, pieces[index].samples)
            try:
                loss = loss_of(probe.run(step_on(shared, part, rest)))
            except (ValueError, TypeError, KeyError, AttributeError, AssertionError, PerfkitError):
                loss = None  # The model does something else when it is not training.
            value = None if loss is None or model.randomness.of_all() != before else float(loss)
        return shared.group.broadcast(value, 0)

    dtypes = {weight.spec.dtype for weight in shared.weights if weight.spec.dtype.is_floating_point}
    tolerance = max((_TOLERANCE.get(dtype, _HALF_TOLERANCE) for dtype in dtypes), default=0.0)
    if torch.float32 in dtypes:
        modes = _float32_modes(shared.group.device)
        tolerance = max(tolerance, *(_REDUCED_TOLERANCE.get(mode, 0.0) for mode in modes))
    if "mixed" in shared.trainer.precision:
        tolerance = _HALF_TOLERANCE
    return microbatch_warnings.is_mean_of_parts(
        loss_on, batch, pieces, max(tolerance, _TOLERANCE[torch.float32] / 10)
    )


def _float32_modes(device: torch.device) -> list[str]:
    """How products, convolutions and RNNs compute. cuDNN uses TF32 by default."""
    backends: Any = torch.backends
    library = backends.cudnn if device.type == "cuda" else backends.mkldnn
    products = backends.cuda.matmul if device.type == "cuda" else library.matmul
    return [kind.fp32_precision for kind in (products, library.conv, library.rnn)]
