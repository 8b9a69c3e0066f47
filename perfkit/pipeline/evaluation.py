"""Runs `validation_step`, `test_step` and `predict_step` through the stages, where the step allows it.

The step is divided as a training step is, so its logs, output and state are the whole batch's. A step that
cannot go that way runs whole on every rank, with the weights on loan.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from perfkit._torch.modules import forward_hooks_of
from perfkit.core.oom import is_out_of_memory
from perfkit.distributed.agreement import portable_error
from perfkit.distributed.process_groups import is_lost_contact
from perfkit.distributed.skeleton import separate
from perfkit.errors import PerfkitError
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.microbatch.events import OpCall
from perfkit.microbatch.exact_batch import Division
from perfkit.microbatch.slicing import CannotSlice, Microbatch, sliced
from perfkit.microbatch.state import ModuleState, is_data
from perfkit.pipeline import inspection, splitting
from perfkit.pipeline.batch_step import BatchStep, RankReport
from perfkit.pipeline.exactness import Exactness
from perfkit.pipeline.planning import forward_layout
from perfkit.pipeline.probe import Probe
from perfkit.pipeline.request import PipelineRequest
from perfkit.pipeline.runtime.stage import Stages
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer import user_code
from perfkit.trainer.batches import collated_shapes

_PER_RANK = 2  # micro-batches, for the analysis
_TIMED_RUNS = 2
_MESSAGE_MS = 0.5
_PATIENCE = 3  # batches in a row that the stages could not run, before none is tried
_LARGE_TABLE = 512  # `ModuleState` does not look into a larger dict.


class _NeedsLoans(Exception):
    """The step must run whole on every rank. The message says why."""


class _Divider(Exactness):
    """Divides evaluation batches, whose result is always the whole batch's, whatever count was named."""

    stated: int | None = None  # the loader's batch size

    def pieces_of(self, batch: Any, count: int) -> list[Microbatch]:
        if self._request.split_batch is not None:
            return super().pieces_of(batch, count)
        sizes = {shape[0] for shape in collated_shapes(batch) if shape}
        samples = sizes.pop() if len(sizes) == 1 else 0
        try:
            return sliced(batch, samples if samples <= (self.stated or samples) else None, count)
        except CannotSlice:
            return [Microbatch(batch, 1)]

    def _say(self, message: str, topic: str | None) -> None:
        logging.getLogger("perfkit").debug("In evaluation: %s", message)


class _ForwardProbe(Probe):
    """Times each event's forward pass, and notes whether any draws random numbers."""

    events_draw = False

    def execute(self, call: OpCall) -> Any:
        before = self.model.randomness.of_all()
        with torch.no_grad():
            result = super().execute(call)
        self.events_draw |= self.model.randomness.of_all() != before
        return result


class _ForwardStep(BatchStep):
    """A batch whose stages run no backward pass."""

    def run(self) -> RankReport:
        with torch.enable_grad():  # Torch's schedules insist on it.
            return super().run()

    @staticmethod
    def _step(model: SharedModel, rest: tuple[Any, ...], batch: Any) -> Any:
        with torch.no_grad():
            return BatchStep._step(model, rest, batch)

    def forward(self, stage: int, index: int, message: Any) -> Any:
        with torch.no_grad():
            return super().forward(stage, index, message)

    def backward(self, stage: int, index: int, message: Any, whole: bool) -> None:
        return None


class _ForwardStages(SplitStages):
    """Stages that may begin at a module's later calls, and so have positions for their `split`."""

    def written_weights(self, stage: int) -> list[str]:
        return []


@dataclass
class _Route:
    """How one step runs on one loader's batches."""

    divider: _Divider
    structure: inspection.StepStructure
    names: frozenset[str]  # that the step's code mentions
    draws: bool  # outside its events
    holders: Hashable = None  # for which `stages` were laid out
    stages: SplitStages | None = None
    failures: int = 0


class Evaluation:
    """Evaluates a `SharedModel`, within a fit or alone. Every method is collective."""

    def __init__(self, model: SharedModel, request: PipelineRequest) -> None:
        self._model, self._request = model, request
        self._routes: dict[Hashable, _Route | None] = {}
        self._is_placed = False
        self._no_loss = torch.zeros(())
        self.loader_index = 0  # of the batch under way
        self.microbatches = 0  # in which the last batch went through the stages, or 0 if it ran on loan
        # The stages follow writes by tensors' versions, of which inference mode keeps none.
        for loop in (model.trainer.validate_loop, model.trainer.test_loop, model.trainer.predict_loop):
            model.on_close(partial(setattr, loop, "inference_mode", loop.inference_mode))
            loop.inference_mode = False

    def run(self, name: str, whole: Callable[[], Any], arguments: tuple[Any, ...], is_split: bool) -> Any:
        """Returns the output of the step `name`. `is_split` tells whether training has placed the weights."""
        model, trainer = self._model, self._model.trainer
        model.share_out()
        # A sanity check is over before planning would pay. A step may also take an iterator.
        may_plan = is_split or trainer.state.fn != "fit"
        if model.group.size > 1 and may_plan and not isinstance(arguments[0], Iterator):
            self._is_placed |= is_split
            key = name, self.loader_index, tuple(module.training for module in model.module.modules())
            try:
                with self._stepping(name), torch.no_grad():
                    if (route := self._route(key, name, arguments[0], arguments[1:])) is not None:
                        return self._through_stages(route, arguments[0], arguments[1:])
            except _NeedsLoans as reason:
                route = self._routes.get(key)
                if route is None or route.failures >= _PATIENCE:
                    self._routes[key] = None
                    self._explain(name, reason)
        self.microbatches = 0
        with model.weights_on_loan(), model.replicas.as_world():
            return whole()

    def _explain(self, name: str, reason: Exception) -> None:
        if self._model.trainer.is_global_zero:
            message = "%s runs whole on every rank, and borrows the other ranks' weights, because %s."
            logging.getLogger("perfkit").info(message, name, str(reason).rstrip("."))

    def _stated_batch_size(self, name: str) -> int | None:
        kind = "val" if name == "validation_step" else name.removesuffix("_step")
        loaders = getattr(self._model.trainer, f"{kind}_dataloaders")
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        if isinstance(loaders, list | tuple) and self.loader_index < len(loaders):
            loaders = loaders[self.loader_index]
        return getattr(getattr(loaders, "batch_sampler", None), "batch_size", None)

    @contextmanager
    def _stepping(self, name: str) -> Iterator[None]:
        """Puts the step in the place of `training_step`, with a loss that needs no gradient."""
        model, before = self._model, self._model.step
        model.step = lambda *args: {"loss": self._no_loss, "output": getattr(model.module, name)(*args)}
        try:
            yield
        finally:
            model.step = before

    # Planning.

    def _route(self, key: Hashable, name: str, batch: Any, rest: tuple[Any, ...]) -> _Route | None:
        if key not in self._routes:
            route, reason = None, None
            try:
                route = self._plan(name, batch, rest)
            except Exception as error:
                if is_out_of_memory(error) or is_lost_contact(error):
                    raise
                reason = _reason_of(error)
            if reason := next(filter(None, self._model.group.all_gather_object(reason)), None):
                raise _NeedsLoans(reason)
            self._routes[key] = route
        return self._routes[key]

    def _plan(self, name: str, batch: Any, rest: tuple[Any, ...]) -> _Route:
        model, ranks = self._model, self._model.group.size
        names = user_code.mentions(getattr(model.module, name), model.module)
        sign = "generate" if "generate" in names else user_code.outside_effect(names)
        sign = sign or user_code.outer_state_of_layers(model.module)
        if reason := self._agreed(f"its code uses {sign}" if sign else self._unseen_state(names)):
            raise _NeedsLoans(reason)
        divider = _Divider(model, replace(self._request, microbatches=None))
        divider.count, divider.stated = _PER_RANK * ranks, self._stated_batch_size(name)
        divider.analyse(batch, rest)
        divider.is_joined = True  # There is no backward pass that could start early.
        structure, pieces = divider.inspect(batch, rest, divider.count), divider.divide(batch).pieces
        if written := (*structure.written_weights, *structure.writing_units):
            raise _NeedsLoans(f"it changes {written[0]}")
        ms, draws = self._measure(structure, pieces[0].batch, rest)
        run_ms = 2 * structure.glue_ms + _MESSAGE_MS  # A stage both replays and records.
        fastest = forward_layout.fastest_count(sum(ms) * len(pieces), run_ms, ranks)
        divider.count = self._request.microbatches or fastest
        if not self._is_placed:
            self._place(structure, ms)
        return _Route(divider, structure, names, draws)

    def _measure(
        self, structure: inspection.StepStructure, batch: Any, rest: tuple[Any, ...]
    ) -> tuple[list[float], bool]:
        """Returns each position's time on a micro-batch, and whether the step draws random numbers."""
        model, positions, runs = self._model, structure.calls.positions, []
        for _ in range(1 if self._is_placed else _TIMED_RUNS):
            with inspection.dry_run(model):
                before = model.randomness.of_all()
                probe = _ForwardProbe(model.view(), model.weights, timed=True)
                probe.run(inspection.step_on(model, batch, rest))
                draws = model.randomness.of_all() != before
            if probe.events_draw:
                raise _NeedsLoans("the model draws random numbers, which would differ in micro-batches")
            times = {position.call: position.forward_ms for position in probe.positions}
            runs += model.group.all_gather_object([times.get(position.call, 0.0) for position in positions])
        return forward_layout.least_times(positions, runs, structure.glue_ms), draws

    def _agreed(self, reason: str | None) -> str | None:
        return next(filter(None, self._model.group.all_gather_object(reason)), None)

    def _unseen_state(self, names: frozenset[str]) -> str | None:
        """Returns what the step's runs could write, and no one could put back or send to the other ranks."""
        for path, module in self._model.module.named_modules():
            for hook in forward_hooks_of(module):
                if user_code.keeps_something(hook):
                    return f"{path or 'the model'} has a forward hook"
            if user_code.fills_containers(names) and user_code.is_users(type(module)):
                for name, item in vars(module).items():
                    if name in names and isinstance(item, dict) and len(item) > _LARGE_TABLE:
                        return f"it may write to the large dict {name}"
        return None

    def _place(self, structure: inspection.StepStructure, ms: list[float]) -> None:
        """Moves the weights to the named split, or else to one that balances this step."""
        model, calls, ranks = self._model, structure.calls, self._model.group.size
        starts: list[int] | None = None
        if self._request.split is not None:
            split = splitting.given_split(model, structure, self._request, len(self._request.split) + 1)
            starts = [calls.cuts[name] for name in split]
        else:
            device = str(model.group.device) if model.group.device.type == "cuda" else "cpu"
            room = usable_bytes(device, free_bytes(device, model.trainer.num_devices)) / 2
            share = sum(weight.nbytes for weight in model.weights) / ranks
            most_bytes = share + min(model.group.all_gather_object(room))
            starts = forward_layout.balanced_starts(calls, ms, ranks, most_bytes)
        if starts is None:
            raise _NeedsLoans("no split of it fits in memory" if calls.cuts else "it cannot be cut")
        holders = forward_layout.holders_under(calls, starts, ranks)
        model.weights.move(holders, [])
        self._is_placed = True

    def _stages(self, route: _Route, count: int) -> SplitStages:
        model, stages = self._model, route.stages
        holders = {weight.name: weight.holders for weight in model.weights}
        calls, placed = route.structure.calls, tuple(holders.values())
        if stages is None or route.holders != placed:
            if (starts := forward_layout.starts_along(calls, holders, model.group.size)) is None:
                route.failures = _PATIENCE
                raise _NeedsLoans("it does not use the weights in the order of the stages")
            split, layout = tuple(map(str, starts)), forward_layout.layout_of(calls, starts, holders)
            schedule = Stages("gpipe", len(starts) + 1, count, model.group).forward_only()
            stages = _ForwardStages(route.structure, split, layout, schedule, [])
        elif stages.schedule.microbatches != count:
            stages = replace(
                stages, schedule=Stages("gpipe", stages.count, count, model.group).forward_only()
            )
        route.holders, route.stages = placed, stages
        return stages

    # Running.

    def _through_stages(self, route: _Route, batch: Any, rest: tuple[Any, ...]) -> Any:
        model, divider = self._model, route.divider
        route.failures += 1
        model.weights.agree_on_buffers()
        try:
            division: Division | None = divider.begin(batch, rest)
        except (PerfkitError, TypeError, ValueError, LookupError) as error:  # `split_batch` may not fit it.
            raise _NeedsLoans(_reason_of(error)) from error
        if reason := self._agreed(self._unseen_state(route.names)):
            raise _NeedsLoans(reason)
        while True:
            assert division is not None
            if route.draws and division.rules is None:
                raise _NeedsLoans("it draws random numbers, and its batch cannot be divided")
            stages = self._stages(route, 1 if divider.runs_whole else divider.count)
            step, reports = self._run_once(stages, division, rest)
            if (failure := next((report.failure for report in reports if report.failure), None)) is None:
                break
            saw_new_events = any(report.saw_new_events for report in reports)
            is_final = isinstance(failure, _NeedsLoans)
            division = None if is_final else divider.after(failure, division, rest, saw_new_events)
            if division is None:  # On loan, an error of the step's own comes again.
                raise _NeedsLoans(_reason_of(failure))
        result = reports[-1].result
        assert result is not None
        divider.succeeded(division)
        step.results.apply(result)
        route.failures, self.microbatches = 0, len(division.pieces)
        return result.output["output"]

    def _run_once(
        self, stages: SplitStages, division: Division, rest: tuple[Any, ...]
    ) -> tuple[BatchStep, list[RankReport]]:
        """Runs the batch, and leaves no trace of it if any rank fails."""
        model = self._model
        random_state = model.randomness.of_all()
        state = ModuleState(model.glue, stages.structure.written_state, restorable=division.rules is None)
        step = _ForwardStep(model, stages, None, division, rest, 1.0)
        own = step.run()
        if own.result is not None:
            try:
                if not all(map(is_data, state.written_values())):
                    raise _NeedsLoans("it stores an object that is not plain data")
                separate(own.result)
            except Exception as error:
                reason = _NeedsLoans(_reason_of(error))
                own.result, own.failure = None, portable_error(reason, model.group.rank)
        reports: list[RankReport] = model.group.all_gather_object(own)
        has_failed = any(report.failure for report in reports)
        if has_failed:
            step.results.undo()
        if division.rules is None:
            if has_failed:
                state.rewind()
            model.randomness.set_all(random_state)
        state.close()
        return step, reports


def _reason_of(error: BaseException) -> str:
    if isinstance(error, _NeedsLoans):
        return str(error)
    return f"it fails in stages ({type(error).__name__}: {str(error).replace('training_step', 'it')[:200]})"
