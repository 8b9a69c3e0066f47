"""Applies a memory budget in a pipeline: a controller, and so a plan, for each of a rank's stages.

Tracing and checking need one micro-batch's forward and backward back to back, which no schedule has.
So they happen in dry runs, and the schedule runs only steps that are planned.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from perfkit.core.collector import without_frames
from perfkit.core.warn import warn
from perfkit.errors import BudgetError
from perfkit.memory import plan_log
from perfkit.memory.budget import Budget
from perfkit.memory.controller import Controller, StepState, TrainingContext
from perfkit.memory.limits import StageLimits
from perfkit.memory.plans import check_made_for
from perfkit.memory.replanning import NewPlan
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.memory.verification import verify
from perfkit.recompute.step import RecordedStep
from perfkit.trainer.dry_run import DryRun
from perfkit.trainer.packages import has_torch_profiler
from perfkit.trainer.protocols import StageFacts, StageMemoryPolicy
from perfkit.trainer.run_log import RunLog

_MOST_DRY_RUNS = 8
_ABOVE_THE_LEAST = 0.02


class StageMemory(StageMemoryPolicy):
    """`ActivationCheckpointing` during one fit under `PipelineStrategy`."""

    def __init__(self, trainer: Any, request: CheckpointingRequest, results: CheckpointingResults) -> None:
        self._trainer, self._request, self._results = trainer, request, results
        self._log = RunLog(trainer)
        self._controllers: dict[int, Controller] = {}
        self._new: dict[int, Any] = {}
        self._of_all_stages: dict[int, Any] = {}
        self._made_dry_runs = False
        self._must_verify = request.verify

    def forget(self) -> None:
        self._controllers.clear()
        self._of_all_stages.clear()

    def news(self) -> tuple[dict[int, Any], bool]:
        news, self._new, self._made_dry_runs = (self._new, self._made_dry_runs), {}, False
        return news

    def begin(self, stage: StageFacts, dry_run: DryRun) -> Any:
        if stage.index not in self._controllers:
            self._start(stage, dry_run)
        return self._context(stage.index, self._planned_step(stage.index, dry_run))

    def finish(self, stage: int, step: Any) -> None:
        if step.tape is not None:
            self._controllers[stage].finish(step)

    def _planned_step(self, stage: int, dry_run: DryRun) -> RecordedStep:
        controller = self._controllers[stage]
        for _ in range(_MOST_DRY_RUNS):
            step = controller.begin(dry_run.batch)
            if controller.state in (StepState.PLANNED, StepState.PLAIN):
                return step.measured_by(None)
            self._made_dry_runs = True
            dry_run.run(functools.partial(self._context, stage, step))
            controller.finish(step)
        return RecordedStep()  # A stage that has no backward gets no plan.

    def _start(self, stage: StageFacts, dry_run: DryRun) -> None:
        budget = self._request.budget
        try:
            self._plan(stage, budget, dry_run)
        except BudgetError as error:
            # The share is one of the plain step, and a stage of one block may be far below that already.
            allowed = (budget.share or 0) * stage.plain_step_bytes
            if error.least_share is None or stage.in_flight * error.least_bytes > allowed:
                raise
            without_frames(error)
            warn(
                f"Stage {stage.index} cannot get below {error.least_share:g} of its own activation peak, "
                f"so it keeps that much under {budget}."
            )
            least = min(1.0, error.least_share + _ABOVE_THE_LEAST)
            self._plan(stage, dataclasses.replace(budget, share=least), dry_run)

    def _plan(self, stage: StageFacts, budget: Budget, dry_run: DryRun) -> None:
        trainer, model, given = self._trainer, self._trainer.lightning_module, self._request.given

        def on_plan(new: NewPlan) -> None:
            self._new[stage.index] = plan = self._plan_of(stage, new)
            if stage.index == trainer.global_rank:
                self._results.plan = plan

        context = TrainingContext(
            model,
            lambda: trainer.optimizers,
            processes=max(1, trainer.num_devices),
            can_measure=not has_torch_profiler(trainer),
        )
        limits = StageLimits(budget, in_flight=stage.in_flight, fixed_bytes=stage.fixed_bytes)
        controller = self._controllers[stage.index] = Controller(limits, context, on_plan)
        if given is not None:
            check_made_for(given, model, given.input_shapes)
            controller.adopt(given, fixed=True)
            self._new[stage.index] = self._given_plan()
        self._before_planning(stage, controller, dry_run)
        self._planned_step(stage.index, dry_run)
        if self._must_verify:
            self._results.verification = verify(controller, dry_run)
            plan_log.report_verification(trainer, self._log, self._results.verification)
            self._must_verify = not stage.is_ranks_last

    def log(self, plans: Mapping[int, Any]) -> None:
        """Logs each stage's plan, and their union, which `plan=` takes in the next run."""
        if not plans or not self._trainer.is_global_zero:
            return
        self._of_all_stages |= plans
        self._log_plans(plans, list(self._of_all_stages.values()))

    # `MemoryBudget` overrides these.

    def _before_planning(self, stage: StageFacts, controller: Controller, dry_run: DryRun) -> None:
        pass

    def _context(self, stage: int, step: RecordedStep) -> Any:
        return step

    def _plan_of(self, stage: StageFacts, new: NewPlan) -> Any:
        return new.plan

    def _given_plan(self) -> Any:
        return self._request.given

    def _log_plans(self, new: Mapping[int, Any], known: list[Any]) -> None:
        for stage, plan in new.items():
            self._log.log_artifact(f"plans/checkpoint-stage{stage}.json", plan.to_json())
        fullest = max(known, key=lambda plan: plan.activation_bytes)
        recompute = {key: hold for plan in known for key, hold in plan.recompute.items()}
        union = fullest.model_copy(update={"recompute": recompute})
        plan_log.log_plan(self._log, union, self._trainer.global_step)
