"""ActivationCheckpointing in a pipeline: a controller, and so a plan, for each stage.

Tracing and checking need one micro-batch's forward and backward back to back, which no schedule has.
So they happen in rehearsals, and the schedule runs only steps that are planned.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from perfkit.errors import BudgetError, PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.planning.checkpoint.planner import Planner, Solution
from perfkit.planning.pipeline.schedules import most_in_flight
from perfkit.runtime.pipeline.skeleton import fresh_copy
from perfkit.runtime.pipeline.stage import Parcel
from perfkit.runtime.recompute.checked import CheckedTape
from perfkit.runtime.tensors import tensors_in
from perfkit.runtime.untouched import snapshot
from perfkit.training.checkpointing import plan_log
from perfkit.training.checkpointing.budget import Budget, Room
from perfkit.training.checkpointing.controller import Controller, Planned, Setting
from perfkit.training.checkpointing.plans import check_made_for
from perfkit.training.checkpointing.rehearsal import Outcome, Rehearsal
from perfkit.training.checkpointing.step import Step
from perfkit.training.checkpointing.verification import Verification, verify
from perfkit.training.packages import from_each_package

if TYPE_CHECKING:
    from perfkit.training.callbacks.activation_checkpointing import ActivationCheckpointing
    from perfkit.training.strategies.pipeline.batch_step import BatchStep
    from perfkit.training.strategies.pipeline.session import Pipeline

_MOST_REHEARSALS = 8
_ABOVE_THE_LEAST = 0.02


class _StageController(Controller):
    """It sees one micro-batch, while the rank's memory must hold `in_flight` of them."""

    in_flight = 1
    crossing_bytes = 0  # of one micro-batch, into and out of the stage

    def limits_for(self, planner: Planner, room: Room | None = None) -> list[int]:
        limits = super().limits_for(planner, room)
        if (share := self.budget.share or 1) < 1:
            # The share is one of the rank's peak, where no plan shrinks what is on its way between stages.
            plain = max(self.known.plain_bytes, planner.plain.activation_bytes)
            plain += (self.in_flight - 1) * _kept_bytes(planner, planner.plain)
            allowed = share * plain - (1 - share) * (self.in_flight + 1) * self.crossing_bytes
            limits = [min(limit, max(0, int(allowed / self.in_flight))) for limit in limits]
        if self.budget.max_bytes is None and not self.budget.fits_what_there_is:
            return limits
        whole = (room or self._step_room).for_activations(planner.graph.devices)
        return [min(limit, size // self.in_flight) for limit, size in zip(limits, whole, strict=True)]

    def refuse_or_warn(self, planner: Planner, least: Solution, room: Room) -> None:
        waiting = (self.in_flight - 1) * _kept_bytes(planner, least)
        peaks = {device: peak + waiting for device, peak in planner.device_peaks(least).items()}
        if self.may_refuse and (device := room.overfull_device(peaks)):
            raise room.whole_peak_error(device, peaks.get(device, 0))
        super().refuse_or_warn(planner, least, room)


def _kept_bytes(planner: Planner, solution: Solution) -> int:
    """What a micro-batch holds from the end of its forward until its backward."""
    graph, dropped = planner.graph, planner.problem.recompute_of(solution.states)
    pending = [moment.subject for moment in graph.moments if moment.event == "save"]
    sizes: dict[int, int] = {}
    while pending:
        if (index := pending.pop()) not in sizes:
            value = graph.values[index]
            replay = value.replay if value.key in dropped else None
            sizes[index] = value.nbytes if replay is None else replay.residue_bytes
            pending += [] if replay is None else replay.inputs
    return sum(sizes.values())


class _StageRehearsal(Rehearsal):
    """A stage's forward on a micro-batch that has arrived, and its backward from gradients of one."""

    def __init__(self, pipeline: Pipeline, work: BatchStep, stage: int, index: int, parcel: Parcel) -> None:
        super().__init__(pipeline.trainer, (), {}, (work.batch_of(index), list(parcel.tensors.values())))
        self._pipeline, self._work, self._place, self._parcel = pipeline, work, (stage, index), parcel

    def highest(self, figure: float) -> float:
        return figure  # A stage rehearses alone.

    def _forward_and_backward(self) -> Any:
        aliases = {number: tensor.detach() for number, tensor in self._parcel.tensors.items()}
        graph, leaving, output = self._work.run_stage(
            *self._place, Parcel(fresh_copy(self._parcel.note), aliases)
        )
        if leaving.note is not None:
            graph.take({n: torch.ones_like(leaving.tensors[n]) for n in leaving.note.differentiable})
        results = output, leaving.tensors if self._keeps_results else None
        del leaving
        graph.backward()
        return results

    @contextmanager
    def _nothing_changes(self, outcome: Outcome | None) -> Iterator[list[Step]]:
        pipeline, self._keeps_results = self._pipeline, outcome is not None
        with ExitStack() as undo:
            # A copy of the weights could be more than the budget leaves.
            undo.enter_context(snapshot(pipeline.module, with_weights=pipeline.findings.writes_parameters))
            for tensor in tensors_in(self._parcel.tensors):
                undo.callback(tensor.copy_, tensor.clone())
            for parameter in pipeline.weights.own():
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            yield []


class StagePlans:
    def __init__(
        self, callback: ActivationCheckpointing, pipeline: Pipeline, report: Callable[[Verification], None]
    ) -> None:
        self._callback, self._pipeline, self._report = callback, pipeline, report
        budget, given = callback._budget, callback._given
        self.max_bytes = budget.max_bytes
        self.share = given.share if given else 0.0 if budget.least else budget.share or 1.0
        self._controllers: dict[int, Controller] = {}
        self._new: dict[int, CheckpointPlan] = {}
        self._everyones: dict[int, CheckpointPlan] = {}
        self._rehearsed = False
        self._must_verify = callback._verify

    def forget(self) -> None:
        """The stages are others now."""
        self._controllers.clear()
        self._everyones.clear()

    def news(self) -> tuple[dict[int, CheckpointPlan], bool]:
        """The plans made since the last call, and whether there were rehearsals."""
        news, self._new, self._rehearsed = (self._new, self._rehearsed), {}, False
        return news

    @contextmanager
    def step(self, work: BatchStep, stage: int, index: int, parcel: Parcel) -> Iterator[None]:
        """Around a stage's forward. Its backward needs nothing, as autograd holds what replay needs."""
        rehearsal = _StageRehearsal(self._pipeline, work, stage, index, parcel)
        with self._pipeline.weights.shapes_shown():
            if stage not in self._controllers:
                self._start(stage, rehearsal)
            step = self._planned_step(self._controllers[stage], rehearsal)
        with step:
            yield
        self._controllers[stage].finish(step)

    def _planned_step(self, controller: Controller, rehearsal: Rehearsal) -> Step:
        for _ in range(_MOST_REHEARSALS):
            step = controller.begin(rehearsal.batch)
            if not isinstance(step.tape, CheckedTape):
                return step.measured_by(None)
            self._rehearsed = True
            controller.finish(rehearsal.run(lambda step=step: step))  # type: ignore[misc]
        return Step()  # A stage that has no backward gets no plan.

    def _start(self, stage: int, rehearsal: Rehearsal) -> None:
        pipeline, budget = self._pipeline, self._callback._budget
        in_flight = most_in_flight(pipeline.stages.orders()[pipeline.wire.rank])
        try:
            self._plan(stage, budget, in_flight, rehearsal)
        except BudgetError as error:
            # The share is one of the plain step, and a stage of one block may be far below that already.
            outline = pipeline.findings.outline
            plain = pipeline.request.microbatches * sum(
                position.saved_bytes for position in outline.positions
            )
            if error.least_share is None or in_flight * error.least_bytes > (budget.share or 0) * plain:
                raise
            least = min(1.0, error.least_share + _ABOVE_THE_LEAST)
            message = f"Stage {stage} cannot get below {error.least_share:g} of its own activation peak, "
            warnings.warn(f"{message}so it keeps that much under {budget}.", PerfkitWarning, stacklevel=2)
            self._plan(stage, dataclasses.replace(budget, share=least), in_flight, rehearsal)

    def _plan(self, stage: int, budget: Budget, in_flight: int, rehearsal: Rehearsal) -> None:
        pipeline, given = self._pipeline, self._callback._given
        setting = Setting(
            pipeline.module,
            lambda: pipeline.trainer.optimizers,
            processes=pipeline.processes_here,
            can_measure=not isinstance(
                pipeline.trainer.profiler, from_each_package("profilers", "PyTorchProfiler")
            ),
        )
        controller = self._controllers[stage] = _StageController(budget, setting)
        controller.in_flight = in_flight
        outline, cuts = pipeline.findings.outline, (pipeline.split or ())[max(0, stage - 1) : stage + 1]
        controller.crossing_bytes = sum(outline.positions[outline.cuts[cut]].crossing_bytes for cut in cuts)

        def on_plan(planned: Planned) -> None:
            self._new[stage] = planned.plan
            if stage == pipeline.wire.rank:
                self._callback._plan = planned.plan

        controller.on_plan = on_plan
        if given is not None:
            check_made_for(given, pipeline.module, given.input_shapes)
            controller.adopt(given, fixed=True)
            self._new[stage] = given
        self._planned_step(controller, rehearsal)
        if self._must_verify:
            self._report(verify(controller, rehearsal))
            self._must_verify = stage + pipeline.wire.size < pipeline.stage_count

    def log(self, plans: dict[int, CheckpointPlan]) -> None:
        """Each stage's, and their union, which `plan=` takes in the next run."""
        if not plans or self._pipeline.wire.rank:
            return
        log, self._everyones = self._pipeline.log, self._everyones | plans
        for stage, plan in plans.items():
            log.log_artifact(f"plans/checkpoint-stage{stage}.json", plan.to_json())
        fullest = max(self._everyones.values(), key=lambda plan: plan.activation_bytes)
        recompute = {key: hold for plan in self._everyones.values() for key, hold in plan.recompute.items()}
        plan_log.log_plan(
            log, fullest.model_copy(update={"recompute": recompute}), self._pipeline.trainer.global_step
        )
