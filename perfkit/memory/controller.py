"""Decides how each step runs under a memory budget. Each step is in one of five states:

    FIRST_TRACE ─▶ plan ─┬─ it drops nothing ─▶ PLAIN ─────────────────┐
         ▲               │                                             │ the batch or the step
         │               └─▶ CHECK ── within the budget ─▶ PLANNED ────┤ has grown, or new
    a layer is frozen,        │ ▲                                      │ layers have run
    thawed or switched   over └─┘ plan again                           ▼
    between train and eval      ▲                                   RETRACE
                                └─ the plan still fits, or a new one ──┘

`Replanner` makes the plans. Each model state has its own `PlanCache`, so returning to one costs nothing.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from perfkit.core.storages import distinct_storages
from perfkit.core.trees import shapes_in, tensors_in
from perfkit.core.warn import WarnOnce
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.measure.capacity import static_memory
from perfkit.measure.cold_steps import CudnnSearches, starts_cold
from perfkit.measure.memory import AllocationTrace, MemoryMeter, bytes_by_device
from perfkit.memory.active_plan import ActivePlan
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import Shapes, growth
from perfkit.memory.limits import StepLimits
from perfkit.memory.plan_cache import PlanCache
from perfkit.memory.replanning import NEW_LAYERS_SHARE, NewPlan, Replanner
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tape import Tape
from perfkit.recompute.trace_to_graph import build_graph
from perfkit.recompute.tracer import TracingTape

_RETRACE_GROWTH = 1.1
_HIDDEN_GROWTH = 1.25  # more than a batch that was not traced can have grown
_MODEL_STATES_KEPT = 8
_MEASURE_EVERY = 256  # plain steps, after measuring at each power of two


class StepState(enum.Enum):
    """How a step runs."""

    FIRST_TRACE = enum.auto()  # traced under `FirstStepPolicy`, since no plan is known to fit
    RETRACE = enum.auto()  # traced under the plan
    CHECK = enum.auto()  # under the plan, with each replay and the peak checked
    PLANNED = enum.auto()  # under the plan, and nothing more
    PLAIN = enum.auto()  # untouched, but measured now and then


@dataclass(frozen=True)
class TrainingContext:
    """What the controller needs to know of the training run."""

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    has_buckets: bool = False  # DDP's, which are rebuilt during the second step
    processes: int = 1  # on this host
    can_measure: bool = True  # False while a profiler of the user's may start


class Controller:
    """Gives each step its tape and meter in `begin`, and learns from them in `finish`."""

    def __init__(
        self,
        limits: StepLimits,
        context: TrainingContext,
        on_plan: Callable[[NewPlan], None] = lambda new: None,
        on_measured: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        self.budget, self.context, self._limits = limits.budget, context, limits
        self.replanner, self._on_measured = Replanner(context.model, limits, on_plan), on_measured
        self.state = StepState.FIRST_TRACE
        self.is_planning = False  # whether the step does more than the plan needs
        self._parameters, self._modules = list(context.model.parameters()), list(context.model.modules())
        self.cache = PlanCache(context.model)
        self._caches = {self._model_state_key(): self.cache}
        self._is_fixed = False
        self._steps = 0
        self._lasting_bytes = Counter[str]()  # what steps have allocated and kept, such as workspaces
        self._cudnn, self._warn = CudnnSearches(context.model), WarnOnce()

    @property
    def plan(self) -> CheckpointPlan | None:
        return self.cache.plan

    def adopt(self, plan: CheckpointPlan, fixed: bool) -> None:
        """Starts from a stored plan. A fixed one stays, whatever the batches do."""
        self.cache.set_plan(plan)
        self.cache.traces.plain_bytes, self._is_fixed = plan.plain_activation_bytes, fixed
        self.replanner.compiler_budget, self.replanner.may_refuse = plan.compiler_budget, False

    def _model_state_key(self) -> tuple[bool, ...]:
        return *(p.requires_grad for p in self._parameters), *(module.training for module in self._modules)

    def _follow_model_state(self) -> None:
        """Switches caches, since freezing a layer or changing its mode changes what a step saves."""
        key, plan = self._model_state_key(), self.plan
        known = self._caches.pop(key, None)
        self.cache = self._caches[key] = known or PlanCache(self.context.model)
        if len(self._caches) > _MODEL_STATES_KEPT:
            del self._caches[next(iter(self._caches))]
        if known is None and self._is_fixed and plan is not None:
            self.adopt(plan, fixed=True)

    # Before the step: `begin`.

    def begin(self, batch: Any) -> RecordedStep:
        """Returns the context in which to run this batch's forward and backward."""
        self._steps += 1
        self._shapes = shapes_in(batch)
        self._follow_model_state()
        cache = self.cache
        self._running = active = cache.active if self._is_fixed else cache.choose(self._shapes)
        self.state = state = self._state_for(active, self._shapes)
        self.is_planning = state is not StepState.PLANNED
        if active is None or state is StepState.RETRACE:
            return self.traced_step(batch, active)
        if state is StepState.CHECK:
            return self.step(active.checked_tape(cache.paths, cache.checks), self.meter(batch))
        if state is StepState.PLAIN:
            self.is_planning = self._steps.bit_count() == 1 or self._steps % _MEASURE_EVERY == 0
            return self.step(None, self.meter(batch) if self.is_planning and not self._is_fixed else None)
        return self.step(active.planned_tape(cache.paths, cache.checks))

    def _state_for(self, active: ActivePlan | None, shapes: Shapes) -> StepState:
        cache = self.cache
        if active is None:
            return StepState.FIRST_TRACE
        if not self._is_fixed and (
            cache.retraces.due
            or (not cache.covers(shapes) and cache.traces.growth(shapes).most > _RETRACE_GROWTH)
        ):
            return StepState.RETRACE
        if not active.recompute:
            return StepState.PLAIN
        is_checked = any(growth(shapes, checked).most <= _RETRACE_GROWTH for checked in active.checked)
        # A fixed plan is never traced, so its new layers are checked instead.
        return StepState.PLANNED if is_checked and not cache.retraces.due else StepState.CHECK

    def step(self, tape: Tape | None = None, meter: MemoryMeter | None = None) -> RecordedStep:
        return RecordedStep(tape, meter, self.replanner.compiler_budget)

    def meter(self, batch: Any = None) -> MemoryMeter | None:
        """Returns a memory meter, or None if the user's own profiler rules one out."""
        context = self.context
        return MemoryMeter(context.model, context.optimizers(), batch) if context.can_measure else None

    def headroom_for(self, batch: Any) -> MemoryHeadroom:
        context = self.context
        static = static_memory(context.model, context.optimizers(), context.has_buckets)
        batch_bytes = bytes_by_device(distinct_storages(tensors_in(batch)))
        return MemoryHeadroom(self.budget, static, batch_bytes, context.processes, self._lasting_bytes)

    def traced_step(self, batch: Any, active: ActivePlan | None = None) -> RecordedStep:
        """Returns a step that is traced under `active`, or else under `FirstStepPolicy`."""
        model, budget = self.context.model, self.budget
        self._room = room = self.headroom_for(batch)
        if (
            self.replanner.may_refuse
            and budget.fits_available_memory
            and (device := room.overfull_device({}))
        ):
            raise room.whole_peak_error(device, 0)  # The step would only run out of memory.
        self._ops_seen_before = len(self.cache.checks.seen)
        meter = MemoryMeter(model, self.context.optimizers(), batch)
        policy = FirstStepPolicy(room.tightest(), 0.0 if budget.least else budget.share or 1.0)
        tape = TracingTape(model, batch, meter, self.cache.checks, active.wanted if active else policy)
        return self.step(tape, meter if self.context.can_measure else None)

    # After backward: `finish`.

    def finish(self, step: RecordedStep) -> None:
        """Learns from the step. Call it before the optimizer, so that a refusal changes no weight."""
        if self.state is StepState.PLAIN:
            self._after_plain(step)
            return
        tape, cache = step.tape, self.cache
        assert tape is not None
        if self.state is StepState.PLANNED:
            if tape.unknown_bytes > NEW_LAYERS_SHARE * cache.traces.plain_bytes:
                cache.retraces.ask_for_new_layers()
        else:
            if self.state is not StepState.CHECK or cache.traces.largest is None:
                cache.traces.saved_elements = max(cache.traces.saved_elements, tape.saved_elements)
            cache.retraces.count_one()
            cache.forget_decisions()
            self._after_check(step) if self.state is StepState.CHECK else self._after_trace(step)
        if not self._is_fixed and tape.saved_elements > _HIDDEN_GROWTH * cache.traces.saved_elements > 0:
            cache.retraces.ask_for_one()

    def _after_plain(self, step: RecordedStep) -> None:
        """Asks for a trace if the step grew while the batch's shapes stayed, as when a loss term sets in."""
        if step.allocations is not None and not self._was_cudnns_search() and not self._rebuilds_buckets():
            measured = max(self._activation_peaks(step.allocations).values(), default=0)
            if measured > _HIDDEN_GROWTH * self.cache.traces.plain_bytes:
                self.cache.retraces.ask_for_one()

    def _after_check(self, step: RecordedStep) -> None:
        """Notes that the plan was checked on these shapes, and gives the replanner the measured peak."""
        cache, active = self.cache, self._running
        assert active is not None and cache.plan is not None
        if self._was_cudnns_search() or self._rebuilds_buckets():
            return
        active.checked.append(self._shapes)
        if step.allocations is None:
            return
        measured = self._activation_peaks(step.allocations)
        peak = max(measured.values(), default=0)
        self._on_measured(peak)
        if cache.traces.largest is None:  # The plan is a stored one.
            if not self._is_fixed and peak > 1.03 * cache.plan.activation_bytes:
                cache.active, cache.traces.plain_bytes = None, 0  # It was made for another step.
        elif active is cache.active and cache.covers(self._shapes):
            self.replanner.after_measuring(cache, measured)

    def _after_trace(self, step: RecordedStep) -> None:
        """Hands the trace to the replanner, unless one-off work spoiled it. Then it is made again."""
        cache, is_search = self.cache, self._was_cudnns_search()
        assert isinstance(step.tape, TracingTape)
        if not step.tape.log.nodes:  # Without backward there is nothing to plan.
            return
        if not is_search:
            planner = self.planner_for(step)
            if self._steps > 1 or not starts_cold(self.context.model):
                saw_new_ops = len(cache.checks.seen) > self._ops_seen_before
                self.replanner.after_trace(cache, self._shapes, planner, self._room, saw_new_ops)
                return
            # A cold step's times are of no use, but its memory shows whether the budget can be met.
            if not self.replanner.fits(cache, planner, planner.plain, self._room):
                self.replanner.refuse_or_warn(cache, planner, planner.least, self._room)
        if cache.active is None:
            cache.checks.exact.clear()  # So that the next trace times the shortcuts again.
        elif cache.covers(self._shapes):
            cache.retraces.ask_for_one()

    def _was_cudnns_search(self) -> bool:
        return self._cudnn.count_step((self._model_state_key(), *map(tuple, self._shapes)))

    def _rebuilds_buckets(self) -> bool:
        return self.context.has_buckets and self._steps <= 2

    def _activation_peaks(self, allocations: AllocationTrace) -> dict[str, int]:
        if self._steps == 1:  # Under a stored plan, this is where libraries allocate their workspaces.
            allocations.mark_as_static(allocations.survivors())
        return allocations.reading().activation_bytes

    def planner_for(self, step: RecordedStep) -> Planner:
        """Returns the planner of the step that `traced_step` gave last."""
        assert isinstance(step.tape, TracingTape)
        if step.unreported:
            self._warn(
                f"The allocator of {min(step.unreported)} does not report to torch's profiler, so perfkit "
                "estimates memory from the tensors' sizes, and cannot check the peak. Leave some room.",
                "unmeasured",
            )
        elif step.allocations is None:
            self._warn(
                "Another torch profiler is in use, so perfkit estimates memory and cannot check the peak. "
                "Plan in a run without it, and give that plan with plan=.",
                "unmeasured",
            )
        graph = build_graph(step.tape.log, step.allocations, self.cache.checks, self.cache.shortcut_costs)
        if step.allocations is not None:
            lasting = step.allocations.static_bytes
            if self.context.has_buckets and self._steps == 2:  # The new ones only replace the old.
                trained = (parameter for parameter in self._parameters if parameter.requires_grad)
                lasting = lasting - bytes_by_device(distinct_storages(trained))
            self._room.take(lasting)
            self._lasting_bytes |= lasting
        return Planner(graph.model_copy(update={"optimizer_state_share": self._room.costs.state_share}))

    def limits_for(self, planner: Planner) -> list[int]:
        """Returns each device's limit on activations, for the step that `traced_step` gave last."""
        return self._limits.for_planner(planner, self._room, self.cache.traces)
