"""A pipeline's training: `plan` on the first batch, then `train` on each."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from perfkit.core.warn import WarnOnce
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.patches import Patches
from perfkit.pipeline import microbatch_warnings, splitting, survey
from perfkit.pipeline.batch_step import BatchStep, RankReport
from perfkit.pipeline.gradients import Gradients, clip_values, norm_over_ranks
from perfkit.pipeline.logs import replay_logs
from perfkit.pipeline.planning.call_sequence import Split
from perfkit.pipeline.request import PipelineRequest, check_loader
from perfkit.pipeline.runtime.microbatches import Microbatch, sliced, split_by
from perfkit.pipeline.runtime.stage import Stages
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer.batches import evident_batch_size, step_arguments
from perfkit.trainer.clipping import LocalNorm, use_total_norm
from perfkit.trainer.packages import overrides
from perfkit.trainer.plan_log import log_placement
from perfkit.trainer.protocols import memory_policy
from perfkit.trainer.run_log import RunLog

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

_GRADIENT_HOOKS = ("configure_gradient_clipping", "on_before_optimizer_step", "on_after_backward")


class StepTimes(NamedTuple):
    """One batch's times, which are the same on every rank."""

    stage_ms: list[float]  # forward and backward, without waits
    rank_ms: list[float]
    pipeline_ms: float
    extra_work: bool  # It also moved the model, or planned.


class Pipeline:
    """Trains a `SharedModel` in stages, for one fit."""

    def __init__(
        self, model: SharedModel, request: PipelineRequest, resumed: Split | None, patches: Patches
    ) -> None:
        """`resumed` is a checkpoint's split. The `patches` last until the fit ends."""
        self._model, self._trainer, self._request, self._resumed = model, model.trainer, request, resumed
        self._log, self._warn_once = RunLog(model.trainer), WarnOnce()
        policy = memory_policy(model.trainer)
        self._memory_limits = policy.limits if policy else None
        self._memory = policy.for_stages(model.trainer) if policy else None
        self.stages: SplitStages | None = None  # None until `plan`
        self.current_plan: PlacementPlan | None = None
        self.last_step: StepTimes | None = None
        self._costs: PipelineCosts | None = None
        self._did_extra_work = False
        use_total_norm(patches, self._total_norm)
        patches.wrap(torch.nn.utils, "clip_grad_value_", clip_values)

    @property
    def _split_stages(self) -> SplitStages:
        assert self.stages is not None
        return self.stages

    def _total_norm(self, gradients: list[Tensor], order: float, local_norm: LocalNorm) -> Tensor:
        if self.stages is None or self._model.weights.is_in_step:
            return local_norm(gradients)
        return norm_over_ranks(self._model.weights, gradients, order, local_norm)

    def _warn(self, message: str) -> None:
        if self._model.group.rank == 0:
            is_tokens = message == microbatch_warnings.TOKENS
            self._warn_once(message, microbatch_warnings.COUPLED if is_tokens else None)

    def _overrides(self, hook: str) -> bool:
        return overrides(type(self._model.module), hook)

    def _microbatches_of(self, batch: Any) -> list[Microbatch]:
        request = self._request
        if request.split_batch is not None:
            sampler = getattr(self._trainer.train_dataloader, "batch_sampler", None)
            stated = getattr(sampler, "batch_size", None)
            return split_by(request.split_batch, batch, request.microbatches, stated)
        if request.microbatches == 1:
            return [Microbatch(batch, 1)]
        return sliced(batch, evident_batch_size(batch, self._trainer), request.microbatches)

    # Planning.

    def plan(self, batch: Any, batch_idx: int) -> None:
        """Finds where the step can be cut, chooses a split, and moves the weights to their stages."""
        model, request, resumed = self._model, self._request, self._resumed
        check_loader(self._trainer.train_dataloader)
        pieces, rest = self._microbatches_of(batch), step_arguments(model.module, batch_idx)
        model.share_out()
        structure = survey.inspect_step(model, batch, pieces, rest, request.microbatches)
        count = request.stages(model.group.size)
        schedule = Stages(request.schedule, count, request.microbatches, model.group)
        if request.split is not None:
            split = splitting.given_split(model, structure, request, count)
        elif resumed is not None and len(resumed) == count - 1 and set(resumed) <= set(structure.calls.cuts):
            split = resumed
        elif count == 1:
            split = ()
        else:
            structure.calls.check_room_for(count)
            self._costs = self._measure(structure, schedule, pieces[0], rest)
            split = splitting.fastest_split(self._costs, self._memory is not None)
        self._take(splitting.move_weights(model, structure, split, schedule))
        self._announce(self.plan_of(split))
        for message in (*structure.warnings, *self._partial_views()):
            self._warn(message)

    def _announce(self, plan: PlacementPlan) -> None:
        if self._model.group.rank == 0:
            logging.getLogger("perfkit").info("%s", plan)
            log_placement(self._log, plan)
            if plan.predicted_ms is not None:
                self._log.log_metrics({"placement/predicted_ms": plan.predicted_ms})

    def _partial_views(self) -> Iterator[str]:
        """Yields warnings about the user's code that may take one rank's gradients for the whole model's."""
        if self._model.group.size == 1:
            return
        if hook := next(filter(self._overrides, _GRADIENT_HOOKS), None):
            yield microbatch_warnings.own_gradients(hook)
        for kind in map(type, self._trainer.optimizers):
            if not kind.__module__.startswith(("torch.", "pytorch_lightning.", "lightning.")):
                yield microbatch_warnings.foreign_optimizer(kind.__name__)

    def costs(self, batch: Any, batch_idx: int = 0) -> PipelineCosts:
        """Returns the cost model, which all ranks measure together the first time."""
        if self._costs is None:
            stages, rest = self._split_stages, step_arguments(self._model.module, batch_idx)
            piece = self._microbatches_of(batch)[0]
            self._costs = self._measure(stages.structure, stages.schedule, piece, rest)
        return self._costs

    def _measure(
        self, structure: survey.StepStructure, schedule: Stages, piece: Microbatch, rest: tuple[Any, ...]
    ) -> PipelineCosts:
        from perfkit.pipeline.measuring import measure_costs  # numba is slow to import

        self._did_extra_work = True
        return measure_costs(self._model, structure, schedule, piece, rest, self._memory_limits)

    def move_to(self, split: Sequence[str]) -> None:
        """Collective, between batches."""
        stages = self._split_stages
        if tuple(split) != stages.split:
            stages = splitting.move_weights(self._model, stages.structure, split, stages.schedule)
            self._take(stages)
        self.current_plan = self.plan_of(stages.split)

    def _take(self, stages: SplitStages) -> None:
        self.stages, self._did_extra_work = stages, True
        self.current_plan = self.plan_of(stages.split)
        if (rank := splitting.rank_with_all_weights(self._model)) is not None:
            self._warn(microbatch_warnings.whole_on(rank))
        if self._memory is not None:
            self._memory.forget()

    def plan_of(self, split: Sequence[str]) -> PlacementPlan:
        settings = {"schedule": self._request.schedule, "microbatches": self._request.microbatches}
        structure, ranks = self._split_stages.structure, self._model.group.size
        return splitting.describe_split(structure, split, ranks, self._costs, **settings)

    # Training.

    def train(self, batch: Any, rest: tuple[Any, ...], batch_idx: int) -> Any:
        """Runs forward and backward of all micro-batches, and returns what `training_step` would.

        The loss that it returns delivers the gradients when Lightning calls its backward.
        """
        model, accumulated = self._model, self._trainer.accumulate_grad_batches
        step = BatchStep(model, self._split_stages, self._memory, self._microbatches_of(batch), rest)
        keeps_old = self._overrides("optimizer_zero_grad") or self._overrides("on_before_zero_grad")
        groups = self._trainer.optimizers[0].param_groups if batch_idx % accumulated == 0 else []
        gradients = Gradients(model.weights, {id(p) for group in groups for p in group["params"]}, keeps_old)
        model.weights.buffers_agree = False
        own = step.run()
        own.tied_with_gradient = gradients.tied_with_gradient()
        reports: list[RankReport] = model.group.all_gather_object(own)
        if failure := step.failure or next((report.failure for report in reports if report.failure), None):
            raise failure
        gradients.set_aside({name for report in reports for name in report.tied_with_gradient})
        self._note_times(reports)
        last = reports[-1]  # Only the last stage has run the step to its end.
        if last is not own or self._split_stages.count > model.group.size:
            step.state.apply(last.changes)
        replay_logs(model.module, step.view, last.logs)
        if last.averages_over_tokens:
            self._warn(microbatch_warnings.TOKENS)
        if self._memory is not None:
            self._memory.log({stage: plan for r in reports for stage, plan in r.checkpoint_plans.items()})
        output = torch.zeros((), device=model.group.device) if last.output is None else last.output
        expected = 1 / accumulated if self._overrides("backward") else None
        if isinstance(output, Mapping):
            return {**output, "loss": gradients.stand_in_for(output["loss"], expected)}
        return gradients.stand_in_for(output, expected)

    def _note_times(self, reports: list[RankReport]) -> None:
        stages = range(self._split_stages.count)
        stage_ms = [reports[stage % len(reports)].stage_ms.get(stage, 0.0) for stage in stages]
        extra_work = self._did_extra_work or any(report.made_dry_runs for report in reports)
        rank_ms = [sum(report.stage_ms.values()) for report in reports]
        self.last_step = StepTimes(stage_ms, rank_ms, max(report.wall_ms for report in reports), extra_work)
        self._did_extra_work = False
