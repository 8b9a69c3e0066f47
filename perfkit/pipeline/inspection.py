"""Finds the structure of the training step, from dry runs that all ranks make together."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from perfkit._torch.modules import BUFFERS, NormWithStatistics
from perfkit.core.oom import is_out_of_memory
from perfkit.core.trees import shapes_in
from perfkit.distributed.agreement import portable_error
from perfkit.distributed.skeleton import fresh_copy
from perfkit.errors import PerfkitError
from perfkit.microbatch.analysis import Trace, tolerance_of
from perfkit.microbatch.events import ModelView
from perfkit.microbatch.exact_batch import Division, ExactBatch
from perfkit.microbatch.learning import compare_runs, eager_dry_run
from perfkit.microbatch.rules import NotExact, NotLinear, Rules
from perfkit.microbatch.slicing import Microbatch, rows_of
from perfkit.microbatch.state import Change, ModuleState, Path
from perfkit.microbatch.units import is_metric
from perfkit.pipeline.planning.call_sequence import Call, CallSequence, WeightInfo
from perfkit.pipeline.probe import Inspection, Probe
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer.batches import loss_of
from perfkit.trainer.dry_run import refuse_if_different, tolerance_for


@dataclass
class StepStructure:
    """Where the step can be cut, and what state it writes."""

    input_shapes: list[list[int]]
    calls: CallSequence
    held: dict[Call, tuple[int, frozenset[int]]]
    written_state: set[Path]
    renewed_buffers: list[str]  # that the step both writes and saves for backward
    written_weights: list[str]  # parameters
    writing_units: list[str]  # that change their own buffers or attributes
    unit_attributes: list[tuple[str, str, str]]  # that the step writes: the unit, its module, the attribute
    glue_ms: float = 0.0  # the host's time in one run of the step, without its events


@contextmanager
def dry_run(shared: SharedModel) -> Iterator[None]:
    """Surrounds a run of the step that all ranks make together, on copies of the weights."""
    with eager_dry_run(shared.trainer), shared.weights.lending(copies=True), shared.in_step():
        yield


def step_on(shared: SharedModel, batch: Any, rest: tuple[Any, ...]) -> Callable[[], Any]:
    """Returns a call of `training_step` on a copy of the batch."""
    copy = fresh_copy(batch)
    return lambda: shared.step(copy, *rest)


# Where samples meet.


def learn_rules(
    shared: SharedModel, rules: Rules, batch: Any, pieces: list[Microbatch], rest: tuple[Any, ...]
) -> NotExact | None:
    """Adds to `rules` on every rank, or returns why micro-batches cannot be exact."""
    if pieces[0].rows is not None:  # Two are enough, and need far less memory than the batch.
        pieces = pieces[:2]
        batch = rows_of(batch, slice(0, pieces[0].samples + pieces[1].samples))
    model, tolerance = shared.view(), tolerance_of(shared.module, shared.trainer.precision)

    def step(batch: Any) -> Any:
        return shared.step(batch, *rest)

    def run(trace: Trace, call: Callable[[], Any]) -> None:
        Probe(model, shared.weights, observer=trace, sees_functions=True).run(call)

    division = Division(batch, pieces)
    found = compare_runs(model, shared.glue, division, step, partial(dry_run, shared), run, tolerance)
    learnt, failure = shared.group.broadcast(found, 0)
    rules.update(learnt)
    return failure


# Where it can be cut.


def inspect_step(
    shared: SharedModel, division: Division, rest: tuple[Any, ...]
) -> tuple[StepStructure | None, BaseException | None]:
    """Returns rank 0's findings on every rank, or why the division must change."""
    structure, failure = None, None
    try:
        structure = _inspect(shared, division, rest)
    except Exception as error:
        if division.rules is None or isinstance(error, PerfkitError) or is_out_of_memory(error):
            raise
        failure = portable_error(error, shared.group.rank)
    return shared.group.broadcast((structure, failure), 0)


def _inspect(shared: SharedModel, division: Division, rest: tuple[Any, ...]) -> StepStructure:
    model, glue_ms, tail_bytes = shared.view(), 0.0, 0

    def step(batch: Any) -> Any:
        return shared.step(batch, *rest)

    with dry_run(shared):
        state, batch = (
            ModuleState(model.modules, None, restorable=False),
            fresh_copy(division.pieces[0].batch),
        )
        if division.rules is None:
            inspection = Inspection(model, shared.weights)
            loss_of(inspection.run(lambda: step(batch)))
            changes = state.changes()
        else:
            glue = ModuleState(shared.glue, None, restorable=True)
            exact = ExactBatch(model, division, step, glue, 1.0)
            exact.rewind()
            recorder = exact.recorder(model, 0, batch)
            inspection = Inspection(model, shared.weights, recorder, division.rules.sees_functions)
            exact.add(recorder, inspection.run(lambda: step(batch)), inspection.is_differentiable)
            changes, started = state.changes(), time.perf_counter()
            try:
                exact.estimate()
            except NotLinear:
                if not division.is_joined:
                    raise
            finally:
                glue.close()
            tail_bytes = recorder.record.whole_batch_bytes()
            glue_ms = (time.perf_counter() - started) * 1e3
    if not inspection.positions[0].call[0]:
        raise PerfkitError(
            f"training_step calls no module of {type(shared.module).__name__} that holds a weight, so "
            "there is nothing to cut. Call modules as `module(x)`, and not as `module.forward(x)`."
        )
    structure = _structure(shared, model, inspection, changes, shapes_in(division.batch))
    structure.glue_ms, structure.calls.tail_bytes = glue_ms, tail_bytes
    return structure


def _structure(
    shared: SharedModel,
    model: ModelView,
    inspection: Inspection,
    changes: list[Change],
    input_shapes: list[list[int]],
) -> StepStructure:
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
    unit_of = {inner: name for name, unit in model.units.items() for inner in unit.modules()}
    in_units = [change for change in changes if model.modules[change.holder[0]] in unit_of]
    places = {(*change.holder, change.key)[:2] for change in in_units}
    filled = [change for change in changes if change.kind == "fill" and change.holder[0] in shared.glue]
    may_be_saved = inspection.saved_buffers | {change.name for change in filled}
    written = {change.name for change in changes} | inspection.written
    return StepStructure(
        input_shapes,
        CallSequence(type(shared.module).__name__, inspection.positions, weights, own),
        {position.call: position.held for position in inspection.positions},
        {(*change.holder, change.key) for change in filled},
        sorted((written & may_be_saved & dict(shared.module.named_buffers()).keys()) - _statistics(model)),
        sorted(name for name in inspection.written if not weights[name].is_buffer),
        sorted({unit_of[model.modules[path]] for path, _ in places}),
        sorted((unit_of[model.modules[path]], path, name) for path, name in places if name != BUFFERS),
    )


def _statistics(model: ModelView) -> set[str]:
    """Returns the buffers of norms and metrics, which backward does not read."""
    return {
        name
        for path, module in model.modules.items()
        if isinstance(module, NormWithStatistics) or is_metric(module)
        for name, _ in module.named_buffers(path)
    }


def refuse_unless_repeatable(shared: SharedModel, batch: Any, rest: tuple[Any, ...]) -> None:
    """Raises on all ranks if two dry runs on a micro-batch give different losses."""
    own = []
    for _ in range(2):
        with dry_run(shared):
            loss = loss_of(Probe(shared.view(), shared.weights).run(step_on(shared, batch, rest)))
        own.append([] if loss is None else [float(loss.detach())])
    for one, other in shared.group.all_gather_object(own):
        refuse_if_different(one, other, tolerance_for(shared.module))
