"""A pipeline's training: `plan` on the first batch, then `train` on each."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from perfkit.core.warn import WarnOnce
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.microbatch.exact_batch import Division
from perfkit.patches import Patches
from perfkit.pipeline import inspection, splitting
from perfkit.pipeline.batch_step import BatchStep, RankReport
from perfkit.pipeline.checkpoints import SavedSplit
from perfkit.pipeline.exactness import Exactness
from perfkit.pipeline.gradients import Gradients, clip_values, norm_over_ranks
from perfkit.pipeline.loss_scale import LossScale
from perfkit.pipeline.planning.call_sequence import Split
from perfkit.pipeline.planning.schedules import OTHER_SCHEDULES, Variant
from perfkit.pipeline.replicas.lockstep import Lockstep
from perfkit.pipeline.replicas.predictions import log_other_layouts, shared_costs
from perfkit.pipeline.replicas.replica_step import ReplicaStep
from perfkit.pipeline.request import MOST_MICROBATCHES, PipelineRequest
from perfkit.pipeline.runtime.stage import Stages
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer.batches import step_arguments
from perfkit.trainer.clipping import LocalNorm, use_total_norm
from perfkit.trainer.packages import overrides
from perfkit.trainer.plan_log import log_placement
from perfkit.trainer.protocols import memory_policy
from perfkit.trainer.run_log import RunLog

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

_PER_RANK = 2  # micro-batches, to begin with
_WORTH_DOUBLING = 0.97


class StepTimes(NamedTuple):
    """One batch's times, which are the same on every rank."""

    stage_ms: list[float]  # forward and backward, without waits
    rank_ms: list[float]
    pipeline_ms: float
    extra_work: bool  # It also moved the model, or planned.


class Pipeline:
    """Trains a `SharedModel` in stages, for one fit."""

    def __init__(
        self, model: SharedModel, request: PipelineRequest, resumed: SavedSplit | None, patches: Patches
    ) -> None:
        """`resumed` is a checkpoint's split. The `patches` last until the fit ends."""
        self._model, self._trainer, self._request, self._resumed = model, model.trainer, request, resumed
        self._log, self._warn = RunLog(model.trainer), WarnOnce()
        policy = memory_policy(model.trainer)
        self._memory_limits = policy.limits if policy else None
        self._memory = policy.for_stages(model.trainer) if policy else None
        self.stages: SplitStages | None = None  # None until `plan`
        self.current_plan: PlacementPlan | None = None
        self.last_step: StepTimes | None = None
        self._exactness = Exactness(model, request)
        self._lockstep = Lockstep(model, self._exactness)
        self.ranks = model.group.size  # of each replica
        self._schedule_name = request.schedule
        self._structures: dict[
            int, inspection.StepStructure
        ] = {}  # These two go by the count of micro-batches.
        self._costs: dict[int, PipelineCosts] = {}
        self._did_extra_work = False
        self._loss_scale = LossScale(model, patches)
        use_total_norm(patches, self._total_norm)
        patches.wrap(torch.nn.utils, "clip_grad_value_", clip_values)

    @property
    def _split_stages(self) -> SplitStages:
        assert self.stages is not None
        return self.stages

    def _total_norm(self, gradients: list[Tensor], order: float, local_norm: LocalNorm) -> Tensor:
        if self.stages is None or self._model.weights.is_in_step or self._model.weights.joint_run:
            return local_norm(gradients)
        return norm_over_ranks(self._model.weights, gradients, order, local_norm)

    def _overrides(self, hook: str) -> bool:
        return overrides(type(self._model.module), hook)

    # Planning.

    def plan(self, batch: Any, batch_idx: int) -> None:
        """Finds where the step can be cut, chooses a split, and moves the weights to their stages."""
        model, request, resumed = self._model, self._request, self._resumed
        rest, stages = step_arguments(model.module, batch_idx), request.stages(model.group.size)
        model.share_out()
        exactness = self._exactness
        count = request.microbatches or (resumed and resumed.microbatches) or _PER_RANK * model.group.size
        exactness.count = count
        exactness.analyse(batch, rest, may_open_units=True)
        self._lockstep.agree_on_analysis(batch, rest)
        structure = self._structure(batch, rest, count)
        inspection.refuse_unless_repeatable(model, exactness.divide(batch).pieces[0].batch, rest)
        split: Split | None = None
        if request.split is not None:
            split = splitting.given_split(model, structure, request, stages)
        elif resumed and len(resumed.split) == stages - 1 and set(resumed.split) <= set(structure.calls.cuts):
            split = resumed.split
        elif stages == 1:
            split = ()
        else:
            structure.calls.check_room_for(stages)
        may_choose = not (request.microbatches or exactness.reason or (resumed and resumed.microbatches))
        if may_choose and stages > 1:
            exactness.count = count = self._fastest_count(batch, rest, count, split)
        count, split, link = self._agree_on_costs(batch, rest, split)
        if split is None:
            split = splitting.fastest_split(self._measure(batch, rest, count), self._memory is not None)
        split = self._lockstep.first(split)
        schedule = self._schedule(exactness.divide(batch), count)
        self._take(splitting.move_weights(model, self._structures[count], split, schedule))
        self._announce(self.plan_of(split))
        if link is not None and self._trainer.is_global_zero:
            log_other_layouts(self._log, self._costs[count], model.replicas.count, link, exactness.is_joined)

    def _agree_on_costs(self, batch: Any, rest: tuple[Any, ...], split: Split | None) -> tuple[int, Any, Any]:
        """Returns the first replica's count and split, and if costs are measured, the replicas' link."""
        lockstep, replicas = self._lockstep, self._model.replicas
        count, split, is_measured = lockstep.first((self._exactness.count, split, bool(self._costs)))
        self._exactness.count, link = count, None
        self._structure(batch, rest, count)
        if is_measured or split is None or (replicas.count > 1 and self._trainer.loggers):
            self._costs[count], link = shared_costs(replicas.column, self._measure(batch, rest, count))
        return count, split, link

    def _warn_on_rank_0(self, message: str) -> None:
        if self._trainer.is_global_zero:
            self._warn(message)

    def _structure(self, batch: Any, rest: tuple[Any, ...], count: int) -> inspection.StepStructure:
        if count not in self._structures:
            self._structures[count] = self._exactness.inspect(batch, rest, count)
        return self._structures[count]

    def _schedule(self, division: Division, count: int, name: str | None = None) -> Stages:
        """A joined tail needs every forward pass first, whatever schedule was asked for."""
        name = "gpipe" if division.is_joined else name or self._schedule_name
        is_whole = self._exactness.runs_whole
        group = self._model.group
        return Stages(name, self._request.stages(group.size), 1 if is_whole else count, group)

    def _fastest_count(self, batch: Any, rest: tuple[Any, ...], count: int, split: Split | None) -> int:
        """Doubles the count while that is predicted to save time, or is needed to fit."""

        def score(count: int) -> tuple[float, float]:
            costs = self._measure(batch, rest, count)
            return costs.ranked()[0][:2] if split is None else costs.score(split)

        while 2 * count <= MOST_MICROBATCHES:
            pieces = self._exactness.pieces_of(batch, 2 * count)
            if len(pieces) < 2 * count or (pieces[-1].samples < 2 and not score(count)[0]):
                break
            (overflow, ms), (next_overflow, next_ms) = score(count), score(2 * count)
            if (next_overflow, next_ms) >= (overflow, ms * _WORTH_DOUBLING):
                break
            count *= 2
        return count

    def _announce(self, plan: PlacementPlan) -> None:
        if self._trainer.is_global_zero:
            logging.getLogger("perfkit").info("%s", plan)
            log_placement(self._log, plan)
            if plan.predicted_ms is not None:
                self._log.log_metrics({"placement/predicted_ms": plan.predicted_ms})

    def costs(self, batch: Any, batch_idx: int = 0) -> PipelineCosts:
        """Returns the cost model, which all ranks measure together the first time."""
        rest = step_arguments(self._model.module, batch_idx)
        return self._measure(batch, rest, self._exactness.count)

    def _measure(self, batch: Any, rest: tuple[Any, ...], count: int) -> PipelineCosts:
        from perfkit.pipeline.measuring import measure_costs  # numba is slow to import

        if count not in self._costs:
            self._did_extra_work = True
            structure, division = self._structure(batch, rest, count), self._exactness.divide(batch, count)
            schedule, piece = self._schedule(division, count), division.pieces[0]
            self._costs[count] = measure_costs(
                self._model, structure, schedule, piece, rest, self._memory_limits
            )
        return self._costs[count]

    def variants(self, batch: Any, batch_idx: int) -> dict[Variant, PipelineCosts]:
        """Returns the cost model of each count and schedule that learns the same, the present one first."""
        exactness, rest = self._exactness, step_arguments(self._model.module, batch_idx)
        own, counts = self._split_stages.schedule.microbatches, [exactness.count]
        for count in (2 * own, own // 2) if exactness.reason is None else ():
            if 1 < count <= MOST_MICROBATCHES and len(exactness.pieces_of(batch, count)) == count:
                counts.append(count)
        others = () if exactness.is_joined or own == 1 else OTHER_SCHEDULES[self._schedule_name]
        found = {}
        for count in counts:
            costs = self._measure(batch, rest, count)
            for name in (self._schedule_name, *others):
                schedule = self._schedule(exactness.divide(batch, count), count, name)
                found[Variant(schedule.microbatches, name)] = replace(costs, orders=schedule.orders())
        return found

    @property
    def may_change_count(self) -> bool:
        return self._exactness.reason is None

    def move_to(self, split: Sequence[str], variant: Variant | None = None) -> None:
        """Collective, between batches."""
        stages, exactness = self._split_stages, self._exactness
        if tuple(split) != stages.split:
            stages = splitting.move_weights(self._model, stages.structure, split, stages.schedule)
        if variant is not None and variant != (stages.schedule.microbatches, self._schedule_name):
            self._schedule_name = variant.schedule
            exactness.count = variant.microbatches if self.may_change_count else exactness.count
            stages = replace(stages, structure=self._structures.get(exactness.count, stages.structure))
            stages = stages.under(
                self._schedule(Division(None, [], None, exactness.is_joined), exactness.count)
            )
        if stages is not self.stages:
            self._take(stages)
        self.current_plan = self.plan_of(stages.split)

    def _take(self, stages: SplitStages) -> None:
        self.stages, self._did_extra_work = stages, True
        self.current_plan = self.plan_of(stages.split)
        if (rank := splitting.rank_with_all_weights(self._model)) is not None:
            self._warn_on_rank_0(
                f"Rank {rank} holds nearly all the weights, because its stage reads those of other stages, "
                "as when a module is called twice or the loss penalises every weight. The results are "
                "right, but it saves no memory."
            )
        if self._memory is not None:
            self._memory.forget()

    def plan_of(self, split: Sequence[str]) -> PlacementPlan:
        stages, ranks = self._split_stages, self._model.group.size
        settings = {"schedule": self._schedule_name, "microbatches": stages.schedule.microbatches}
        settings["replicas"] = self._model.replicas.count
        costs = self._costs.get(self._exactness.count)
        return splitting.describe_split(stages.structure, split, ranks, costs, **settings)

    # Training.

    def train(self, batch: Any, rest: tuple[Any, ...], batch_idx: int) -> Any:
        """Runs forward and backward of all micro-batches, and returns what `training_step` would.

        The loss that it returns delivers the gradients when Lightning calls its backward.
        """
        model, accumulated = self._model, self._trainer.accumulate_grad_batches
        division = self._exactness.begin(batch, rest)
        keeps_old = self._overrides("optimizer_zero_grad") or self._overrides("on_before_zero_grad")
        groups = self._trainer.optimizers[0].param_groups if batch_idx % accumulated == 0 else []
        zeroed = {id(parameter) for group in groups for parameter in group["params"]}
        division = self._lockstep.begin(division, zeroed)
        gradients = Gradients(model.weights, zeroed, keeps_old, may_discard=division.rules is not None)
        scale = self._loss_scale.factor() / accumulated
        step, reports = self._run_until_exact(division, rest, gradients, scale)
        gradients.set_aside({name for report in reports for name in report.tied_with_gradient})
        self._note_times(reports)
        result = reports[-1].result
        assert result is not None
        step.results.apply(result)
        output = torch.zeros((), device=model.group.device) if result.output is None else result.output
        self._loss_scale.has_loss = result.output is not None
        expected = scale if self._overrides("backward") else None
        if isinstance(output, Mapping):
            return {**output, "loss": gradients.stand_in_for(output["loss"], expected)}
        return gradients.stand_in_for(output, expected)

    def _run_until_exact(
        self, division: Division, rest: tuple[Any, ...], gradients: Gradients, scale: float
    ) -> tuple[BatchStep, list[RankReport]]:
        """Runs the batch, and again in another way if its micro-batches did not give its own result."""
        while True:
            self._follow(division)
            self._model.weights.buffers_agree = False
            step = ReplicaStep(self._model, self._split_stages, self._memory, division, rest, scale)
            step.buckets = self._lockstep.buckets(self._split_stages)
            own = step.run()
            own.tied_with_gradient = gradients.tied_with_gradient()
            reports: list[RankReport] = self._model.group.all_gather_object(own)
            if self._memory is not None:
                self._memory.log({stage: plan for r in reports for stage, plan in r.checkpoint_plans.items()})
            failure = self._lockstep.settle(step.buckets, reports)
            if failure is None:
                self._exactness.succeeded(division)
                return step, reports
            step.results.undo()
            gradients.discard()
            if (again := self._lockstep.after(failure, division, rest, reports)) is None:
                raise step.failure or failure
            division, self._did_extra_work = again, True

    def _follow(self, division: Division) -> None:
        """Changes the schedule if the tail has become joined, or the count has changed."""
        stages, exactness = self._split_stages, self._exactness
        count = 1 if exactness.runs_whole else exactness.count
        if stages.schedule.microbatches != count or (division.is_joined and stages.schedule.name != "gpipe"):
            self._take(stages.under(self._schedule(division, exactness.count)))

    def _note_times(self, reports: list[RankReport]) -> None:
        stages = range(self._split_stages.count)
        stage_ms = [reports[stage % len(reports)].stage_ms.get(stage, 0.0) for stage in stages]
        extra_work = self._did_extra_work or any(report.made_dry_runs for report in reports)
        rank_ms = [sum(report.stage_ms.values()) for report in reports]
        self.last_step = StepTimes(stage_ms, rank_ms, max(report.wall_ms for report in reports), extra_work)
        self._did_extra_work = False
