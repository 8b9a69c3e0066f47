"""`MemoryBudget` in a pipeline: recompute in each stage, and a tiled loss in the last."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch.optim import Optimizer

from perfkit.core.modules import is_compiled
from perfkit.formats.memory_plan import MemoryPlan, Mix, Technique, TiledLoss
from perfkit.memory import plan_log
from perfkit.memory.controller import Controller
from perfkit.memory.explaining import memory_plan
from perfkit.memory.loss_observer import LossObserver
from perfkit.memory.mix_estimates import MixEstimates, form_of
from perfkit.memory.replanning import NewPlan
from perfkit.memory.request import BudgetRequest, CheckpointingResults
from perfkit.memory.stages import StageMemory
from perfkit.memory.survey import Survey
from perfkit.recompute.step import RecordedStep
from perfkit.trainer.dry_run import DryRun, StepWatcher
from perfkit.trainer.protocols import StageFacts

_OBSTACLES: dict[Technique, str] = {
    "release_gradients": "the pipeline manages the gradients",
    "step_in_backward": "the pipeline adds up the gradients of its micro-batches",
    "microbatches": "the pipeline chooses its own",
}


class _WithProjections:
    """A watcher inside which the logits are deferred."""

    def __init__(self, watcher: StepWatcher, projections: AbstractContextManager[Any] | None) -> None:
        self.watcher, self._projections = watcher, projections

    @property
    def kind(self) -> Hashable:
        return self.watcher.kind

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self.watcher)
            stack.enter_context(self._projections or nullcontext())
            self._open = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def optimizer_step(self) -> AbstractContextManager[None]:
        return self.watcher.optimizer_step()

    def closure(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return self.watcher.closure(optimizer)


class StageMixes(StageMemory):
    """`MemoryBudget` during one fit under `PipelineStrategy`.

    The projection itself is never tiled, since a rank may hold its weight only during the call.
    """

    def __init__(self, trainer: Any, request: BudgetRequest, results: CheckpointingResults) -> None:
        super().__init__(trainer, request, results)
        self._exact, self._given = request.exact, request.given_plan
        self._losses: dict[int, TiledLoss | None] = {}
        self._observer: LossObserver | None = None

    def _before_planning(self, stage: StageFacts, controller: Controller, dry_run: DryRun) -> None:
        model, loss = controller.context.model, None
        if self._given is not None:
            loss = self._given.mix.tiled_loss
        elif stage.is_ranks_last and not is_compiled(model):
            survey = Survey(model, dry_run.batch, self._exact, tiles_projections=False)
            dry_run.run(lambda: _WithProjections(survey, survey.projections()))
            room = 0 if controller.budget.least else controller.headroom_for(dry_run.batch).tightest()
            is_needed = stage.fixed_bytes + stage.in_flight * survey.peak_guess(1, is_tiled=False) > room
            if is_needed and not survey.compiles and (sites := survey.loss_sites()):
                loss = TiledLoss(projections=sites, includes_projection=False, rounds=survey.has_rounded)
        self._losses[stage.index] = loss and loss.model_copy(update={"includes_projection": False})

    def _context(self, stage: int, step: RecordedStep) -> Any:
        self._observer = LossObserver(step, self._losses[stage])
        return _WithProjections(step, self._observer.projections)

    def finish(self, stage: int, step: Any) -> None:
        self._observer = None
        super().finish(stage, step.watcher)

    def _plan_of(self, stage: StageFacts, new: NewPlan) -> MemoryPlan:
        mix, trace = Mix(tiled_loss=self._losses[stage.index]), new.trace
        if self._observer is not None and trace.loss is None:
            self._observer.add_to(trace)
        estimates = MixEstimates(1, Counter(), gradients_stay=True, traces={form_of(mix): trace})
        plan, planner = memory_plan(new, mix, estimates, _OBSTACLES, []), new.planner
        plain, planned = (
            stage.fixed_bytes + (stage.in_flight - 1) * planner.kept_bytes(solution)
            for solution in (planner.plain, planner.following(new.plan.drops))
        )
        savings = [
            each.model_copy(update={"saved_bytes": each.saved_bytes + plain - planned})
            if each.technique == "recompute"
            else each
            for each in plan.savings
        ]
        parts = plan.plain_parts | {"other micro-batches": plain}
        return plan.model_copy(
            update={
                "peak_bytes": plan.peak_bytes + planned,
                "plain_parts": parts,
                "savings": savings,
                "curve": [],
            }
        )

    def _given_plan(self) -> Any:
        return self._given

    def _log_plans(self, new: Mapping[int, Any], known: list[Any]) -> None:
        for stage, plan in new.items():
            self._log.log_artifact(f"plans/memory-stage{stage}.json", plan.to_json())
        fullest = max(known, key=lambda plan: plan.peak_bytes)
        recompute = {key: hold for plan in known for key, hold in plan.checkpointing.recompute.items()}
        loss = next((plan.mix.tiled_loss for plan in known if plan.mix.tiled_loss), None)
        checkpointing = fullest.checkpointing.model_copy(update={"recompute": recompute})
        union = fullest.model_copy(update={"checkpointing": checkpointing, "mix": Mix(tiled_loss=loss)})
        plan_log.log_memory_plan(self._log, union, self._trainer.global_step)
