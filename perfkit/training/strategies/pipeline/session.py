"""The pipeline during one call of fit, validate, test or predict."""

from __future__ import annotations

import inspect
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from perfkit._torch.modules import buffers_of, is_compiled, wrap_total_norm
from perfkit.errors import BudgetError, PerfkitError, PerfkitWarning
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import format_size
from perfkit.patches import Patches
from perfkit.planning.pipeline.outline import Layout, Split
from perfkit.runtime.control_group import ControlGroup
from perfkit.runtime.lost_weights import refuse_saving
from perfkit.runtime.pipeline.absent import is_absent
from perfkit.runtime.pipeline.collectives import guard_collectives
from perfkit.runtime.pipeline.microbatches import Microbatch, sliced, split_by
from perfkit.runtime.pipeline.randomness import Randomness
from perfkit.runtime.pipeline.run import Model
from perfkit.runtime.pipeline.stage import Stages
from perfkit.runtime.pipeline.state_dicts import StateDicts
from perfkit.runtime.pipeline.units import find_units, glue_modules, intercepted, is_metric
from perfkit.runtime.pipeline.weights import Weights
from perfkit.runtime.pipeline.wire import Wire
from perfkit.runtime.tensors import shapes_in
from perfkit.training.batches import evident_batch_size
from perfkit.training.run_log import RunLog
from perfkit.training.strategies.lightning_classes import overrides
from perfkit.training.strategies.pipeline import cautions, survey
from perfkit.training.strategies.pipeline.batch_step import BatchStep, Report
from perfkit.training.strategies.pipeline.gradients import Gradients, clip_values, global_norm
from perfkit.training.strategies.pipeline.hooks import serve_hooks
from perfkit.training.strategies.pipeline.logs import replay_logs
from perfkit.training.strategies.pipeline.request import Request, check_loader, compiled_whole
from perfkit.training.strategies.placement_log import log_plan

if TYPE_CHECKING:
    from perfkit.planning.pipeline.costs import PipelineCosts
    from perfkit.training.strategies.pipeline.recompute import StagePlans

_NEARLY_ALL = 0.95
_GRADIENT_HOOKS = ("configure_gradient_clipping", "on_before_optimizer_step", "on_after_backward")


class StepTimes(NamedTuple):
    """Of one batch, and the same on every rank."""

    stage_ms: list[float]  # forward and backward, without waits
    rank_ms: list[float]
    pipeline_ms: float
    extra_work: bool  # It also moved the model, or planned.


class Pipeline:
    """Until the first batch the model stays as it is. Then it is shared out, and split once it trains."""

    def __init__(self, strategy: Any, request: Request, wire: Wire, control: ControlGroup) -> None:
        self.module, self.trainer = strategy.lightning_module, strategy.lightning_module.trainer
        self.request, self.wire, self.control, self._strategy = request, wire, control, strategy
        self.processes_here = max(1, strategy.num_processes)
        self.weights, self.randomness = Weights(self.module, wire), Randomness(wire.device)
        self.split: Split | None = None
        self.resumed_split: Split | None = None
        self.last_step: StepTimes | None = None
        self.recompute: StagePlans | None = None
        self.is_shared_out = False
        self.batch_idx = 0
        self._costs: PipelineCosts | None = None
        self._input_shapes: list[list[int]] = []
        self._did_extra_work = False
        self._said: set[str] = set()
        self._until_the_end = ExitStack()
        self.state_dicts = StateDicts(self.weights, control, lambda: self.holds_parts)
        self._until_the_end.callback(self.state_dicts.close)

    @property
    def holds_parts(self) -> bool:
        return self.is_shared_out or self.weights.may_not_be_whole

    def prepare(self) -> None:
        """Once the model is built."""
        module, request = self.module, self.request
        self.stage_count = (
            request.stages(self.wire.size) if self.trainer.state.fn == "fit" else self.wire.size
        )
        self._named = request.named_modules(module)
        self.weights.take_stock()
        self.units = find_units(module, set(self._named.values()), self.stage_count)
        self.glue = glue_modules(module, self.units)
        for name, glue in self.glue.items():
            if is_compiled(glue):
                raise compiled_whole(name or type(module).__name__)
        self.log = RunLog(self.trainer)
        patches = Patches()
        self._until_the_end.callback(patches.undo)
        self.state_dicts.add_hooks()
        serve_hooks(self, patches)
        guard_collectives(patches, lambda: self.weights.is_in_step and not self.wire.is_talking)
        wrap_total_norm(patches, self._total_norm)
        patches.wrap(torch.nn.utils, "clip_grad_value_", clip_values)
        for metric in filter(is_metric, module.modules()):  # Each rank's is complete.
            if hasattr(metric, "distributed_available_fn"):
                self._until_the_end.callback(
                    setattr, metric, "distributed_available_fn", metric.distributed_available_fn
                )
                metric.distributed_available_fn = bool
        if self.wire.size > 1:
            self.caution(cautions.counts_stages(self.wire.size))

    def _total_norm(self, local_norm: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.split is None or self.weights.is_in_step:
            return local_norm(*args, **kwargs)
        return global_norm(self.weights, local_norm, *args, **kwargs)

    def reconnect(self) -> bool:
        """Collective, after a failure. False if that has cut a move of the weights short."""
        self.wire = self.weights.wire = Wire(self.wire.device, self.request.timeout)
        own = self.is_shared_out, [weight.holders for weight in self.weights]
        shared_out, holders = zip(*self.wire.everyones(own), strict=True)
        self.is_shared_out, self.weights.buffers_agree = any(shared_out), False
        return all(theirs == holders[0] for theirs in holders)

    def close(self, is_lost: bool) -> None:
        """Unless weights are lost, each rank gets the whole model back."""
        self._until_the_end.close()
        try:
            if self.holds_parts and not is_lost:
                self.weights.make_whole()
        finally:
            self.weights.is_open = False
            refuse_saving(self.module, is_absent)

    def caution(self, message: str) -> None:
        topic = cautions.COUPLED if message == cautions.TOKENS else message
        if topic not in self._said and self.wire.rank == 0:
            warnings.warn(message, PerfkitWarning, stacklevel=2)
        self._said.add(topic)

    # Every batch.

    def same_batch(self, batch: Any) -> Any:
        """Rank 0's, and its random state, so that hooks and evaluation draw the same numbers everywhere."""
        if self.wire.size == 1:
            return batch
        try:
            batch, states = self.wire.broadcast((batch, self.randomness.of_all()), 0)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PerfkitError(
                f"The batch cannot be sent to the other stages ({error}). Make it of tensors, containers and "
                "classes that a module defines at its top level."
            ) from error
        self.randomness.set_all(states)
        return batch

    def share_out(self) -> None:
        """By size alone, as long as nothing is known of the training step."""
        if self.is_shared_out:
            return
        self.weights.take_stock()
        weights, ranks = list(self.weights), self.wire.size
        ends = list(accumulate(weight.nbytes for weight in weights))
        holders = {
            w.name: w.holders
            if self.weights.may_not_be_whole
            else (int((end - w.nbytes / 2) * ranks / (ends[-1] + 1)),)
            for w, end in zip(weights, ends, strict=True)
        }
        self.is_shared_out = True
        self.weights.move(holders, self.trainer.optimizers if self.trainer.state.fn == "fit" else [])
        self.weights.shows_shapes = False
        self.module.to(self.wire.device)

    def model_view(self) -> Model:
        modules = dict(self.module.named_modules())
        weights = {weight.name: weight.parameter for weight in self.weights}
        in_units = {id(buffer) for unit in self.units.values() for buffer in unit.buffers()}
        weights |= {name: buffer for name, buffer in self.module.named_buffers() if id(buffer) in in_units}
        names = {id(item): name for items in (modules, weights) for name, item in items.items()}
        return Model(self.units, weights, names, modules, self.wire.device, self.randomness)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self.weights.is_in_step = True
        try:
            with self.weights.shapes_shown(), self.trainer.precision_plugin.train_step_context():
                yield
        finally:
            self.weights.is_in_step = False

    @contextmanager
    def weights_on_loan(self) -> Iterator[None]:
        """For code that every rank runs whole, and that may use the model in any way, as `generate` does."""
        self.share_out()
        if self.wire.size == 1:
            yield
            return

        def call_unit(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with self.weights.lent(self.units[name].parameters()):
                return call(*args, **kwargs)

        self.weights.agree_on_buffers()
        with self.weights.lending(keeps_for_backward=True), intercepted(self.units, call_unit):
            yield

    # Splitting.

    def other_arguments(self) -> tuple[int, ...]:
        parameters = inspect.signature(self.module.training_step).parameters.values()
        takes_index = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return (self.batch_idx,) if takes_index else ()

    def pieces_of(self, batch: Any) -> list[Microbatch]:
        request = self.request
        if request.split_batch is not None:
            stated = getattr(
                getattr(self.trainer.train_dataloader, "batch_sampler", None), "batch_size", None
            )
            return split_by(request.split_batch, batch, request.microbatches, stated)
        if request.microbatches == 1:
            return [Microbatch(batch, 1)]
        return sliced(batch, evident_batch_size(batch, self.trainer), request.microbatches)

    def split_for(self, batch: Any) -> None:
        """On the first training batch."""
        check_loader(self.trainer.train_dataloader)
        pieces, self._input_shapes = self.pieces_of(batch), shapes_in(batch)
        self.share_out()
        self.findings = self.wire.broadcast(survey.inspect_step(self, batch, pieces), 0)
        outline = self.findings.outline
        self.stages = Stages(self.request.schedule, self.stage_count, self.request.microbatches, self.wire)
        split, resumed = self.request.split, self.resumed_split
        if split is not None:
            within = {name: set(module.modules()) for name, module in self._named.items()}
            given = [
                (name, {at for at, unit in self.units.items() if unit in within[name]}) for name in split
            ]
            split = outline.resolve(given)[: self.stage_count - 1]
        elif (
            resumed is not None and len(resumed) == self.stage_count - 1 and set(resumed) <= set(outline.cuts)
        ):
            split = resumed
        else:
            outline.check_room_for(self.stage_count)
            split = self._best_split(batch) if self.stage_count > 1 else ()
        self.move_to(split, log=True)
        for message in (*self.findings.cautions, *self._partial_views()):
            self.caution(message)

    def _partial_views(self) -> Iterator[str]:
        """Cautions about the user's code that may take one rank's gradients for the whole model's."""
        if self.wire.size == 1:
            return
        if hook := next(filter(self._overrides, _GRADIENT_HOOKS), None):
            yield cautions.own_gradients(hook)
        for kind in map(type, self.trainer.optimizers):
            if not kind.__module__.startswith(("torch.", "pytorch_lightning.", "lightning.")):
                yield cautions.foreign_optimizer(kind.__name__)

    def costs(self, batch: Any) -> PipelineCosts:
        """Collective. They are measured once."""
        if self._costs is None:
            self._did_extra_work = True
            self._costs = survey.measure_costs(self, self.pieces_of(batch)[0])
        return self._costs

    def _best_split(self, batch: Any) -> Split:
        costs = self.costs(batch)
        overflow, _, split = costs.ranked()[0]
        if overflow:
            peaks = costs.predict(split).peak_bytes
            rank = max(range(costs.ranks), key=lambda rank: peaks[rank] - costs.capacity_bytes[rank])
            raise BudgetError(
                f"No split of {type(self.module).__name__} fits in memory. Under the nearest, {list(split)}, "
                f"rank {rank} needs {format_size(peaks[rank])} and has "
                f"{format_size(costs.capacity_bytes[rank])}. "
                "Use more ranks, more micro-batches or a smaller batch"
                + ("." if self.recompute else ", or give the Trainer perfkit.ActivationCheckpointing()."),
                peaks[rank],
            )
        return split

    def move_to(self, split: Sequence[str], log: bool = False) -> None:
        """Collective, between batches. Gradients and optimizer state go with their weights."""
        outline = self.findings.outline
        if tuple(split) != self.split:
            if len(split) != self.stage_count - 1:
                raise PerfkitError(
                    f"split={list(split)} does not make {self.stage_count} stages. Correct it."
                )
            split = outline.resolve([(name, {name}) for name in split])
            self.layout: Layout = outline.layout(split, self.wire.size)
            holders = {name: tuple(sorted(ranks)) for name, ranks in self.layout.holders.items()}
            self.weights.move(holders, self.trainer.optimizers)
            self.weights.buffer_homes = {name: ranks[0] for name, ranks in self.layout.holders.items()}
            self.weights.attribute_homes = {
                (path, attribute): self.layout.homes[unit] % self.wire.size
                for unit, path, attribute in self.findings.unit_attributes
            }
            self.split, self._did_extra_work = split, True
            self._check_shares()
            if self.recompute is not None:
                self.recompute.forget()
        self._strategy.plan = plan = self.plan_of(split)
        if log and self.wire.rank == 0:
            logging.getLogger("perfkit").info("%s", plan)
            log_plan(self.log, plan)
            if plan.predicted_ms is not None:
                self.log.log_metrics({"placement/predicted_ms": plan.predicted_ms})

    def _check_shares(self) -> None:
        total = sum(weight.nbytes for weight in self.weights)
        for rank in range(self.wire.size):
            held = [weight for weight in self.weights if rank in weight.holders]
            shared = sum(weight.nbytes for weight in held if len(weight.holders) > 1)
            if sum(weight.nbytes for weight in held) > _NEARLY_ALL * total and shared > total / 4:
                self.caution(cautions.whole_on(rank))
                return

    def plan_of(self, split: Sequence[str]) -> PlacementPlan:
        outline = self.findings.outline
        stages = outline.layout(tuple(split), self.wire.size).stages
        prediction = None if self._costs is None else self._costs.predict(split)
        return PlacementPlan(
            model=outline.model,
            input_shapes=self._input_shapes,
            devices=[f"rank{rank}" for rank in range(self.wire.size)],
            placement={
                name: stage % self.wire.size for (name, repeat), stage in stages.items() if not repeat
            },
            split=list(split),
            schedule=self.request.schedule,
            microbatches=self.request.microbatches,
            predicted_ms=prediction and prediction.ms,
            predicted_peak_bytes=prediction and prediction.peak_bytes,
        )

    # Training.

    def renew_saved_buffers(self) -> bool:
        """Backward needs such a buffer as it was, although the next micro-batch has written it since."""
        for name in self.findings.renewed_buffers:
            path, _, attribute = name.rpartition(".")
            buffers = buffers_of(self.module.get_submodule(path))
            buffers[attribute] = buffers[attribute].detach().clone()
        return bool(self.findings.renewed_buffers)

    def train(self, batch: Any, *rest: Any) -> Any:
        """What `training_step` would return, with a loss whose backward pass delivers the gradients."""
        accumulated = self.trainer.accumulate_grad_batches
        step = BatchStep(self, self.pieces_of(batch), rest)
        keeps_old = self._overrides("optimizer_zero_grad") or self._overrides("on_before_zero_grad")
        groups = self.trainer.optimizers[0].param_groups if self.batch_idx % accumulated == 0 else []
        gradients = Gradients(self.weights, {id(p) for group in groups for p in group["params"]}, keeps_old)
        self.weights.buffers_agree = False
        own = step.run()
        own.tied_with_gradient = gradients.tied_with_gradient()
        if self.recompute is not None:
            own.checkpoint_plans, own.rehearsed = self.recompute.news()
        reports: list[Report] = self.wire.everyones(own)
        if failure := step.failure or next((report.failure for report in reports if report.failure), None):
            raise failure
        gradients.set_aside({name for report in reports for name in report.tied_with_gradient})
        self._note_times(reports)
        last = reports[-1]
        if last is not own or self.stage_count > self.wire.size:
            step.state.apply(last.changes)
        replay_logs(self.module, step.model, last.logs)
        if last.averages_over_tokens:
            self.caution(cautions.TOKENS)
        if self.recompute is not None:
            self.recompute.log({stage: plan for r in reports for stage, plan in r.checkpoint_plans.items()})
        loss = torch.zeros((), device=self.wire.device) if last.output is None else _mean_loss(last.output)
        loss = gradients.stand_in_for(loss, 1 / accumulated if self._overrides("backward") else None)
        return {**last.output, "loss": loss} if isinstance(last.output, Mapping) else loss

    def _note_times(self, reports: list[Report]) -> None:
        stage_ms = [
            reports[stage % self.wire.size].stage_ms.get(stage, 0.0) for stage in range(self.stage_count)
        ]
        extra_work = self._did_extra_work or any(report.rehearsed for report in reports)
        rank_ms = [sum(report.stage_ms.values()) for report in reports]
        self.last_step = StepTimes(stage_ms, rank_ms, max(report.wall_ms for report in reports), extra_work)
        self._did_extra_work = False

    def _overrides(self, hook: str) -> bool:
        return overrides(type(self.module), hook)


def _mean_loss(output: Any) -> torch.Tensor:
    return output["loss"] if isinstance(output, Mapping) else output
