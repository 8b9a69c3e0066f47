"""Decides how each step runs under a memory budget. Each step is in one of five states:

    FIRST_TRACE ─▶ plan ─┬─ it drops nothing ─▶ PLAIN ─────────────────┐
         ▲               │                                             │ the batch or the step
         │               └─▶ CHECK ── within the budget ─▶ PLANNED ────┤ has grown, or new
    a layer is frozen,        │ ▲                                      │ layers have run
    thawed or switched   over └─┘ plan again                           ▼
    between train and eval      ▲                                   RETRACE
                                └─ the plan still fits, or a new one ──┘

With `learns_in_dry_runs`, the traces and checks are dry runs, and each real step is PLANNED or PLAIN.
`Replanner` makes the plans. Each model state has its own `PlanCache`, so returning to one costs nothing.
"""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn
from torch.optim import Optimizer

from perfkit._torch.autograd import next_node_number
from perfkit.core.interrupts import uninterrupted
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import shapes_in, tensors_in
from perfkit.core.warn import WarnOnce, warn
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.measure.capacity import static_memory
from perfkit.measure.cold_steps import CudnnSearches, starts_cold
from perfkit.measure.memory import AllocationTrace, MemoryMeter, bytes_by_device
from perfkit.memory.active_plan import ActivePlan
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import growth
from perfkit.memory.holdings import Holdings
from perfkit.memory.limits import StepLimits
from perfkit.memory.path_variety import ROOMY_SHARE, PathVariety
from perfkit.memory.plan_cache import PlanCache, StepSize
from perfkit.memory.replanning import NEW_LAYERS_SHARE, NewPlan, Replanner
from perfkit.memory.sparse_gradients import SparseGradients
from perfkit.memory.step_trace import StepTrace
from perfkit.memory.watched_step import RoomyStep, WatchedStep, most_held_by, watched_step
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.lean_tracer import LeanTracingTape
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tape import Tape
from perfkit.recompute.trace_to_graph import build_graph
from perfkit.recompute.tracer import TracingTape

_RETRACE_GROWTH = 1.1
_HIDDEN_GROWTH = 1.25  # more than a batch that was not traced can have grown
_LIGHTNINGS_NODES = 4  # that a real step has and a dry run has not, such as for scaling the loss
_NOISE = 1.005
_TRAINS, _IS_TRAINING = attrgetter("requires_grad"), attrgetter("training")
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
    has_buckets: bool = False  # DDP's, besides the gradients
    processes: int = 1  # on this host
    can_measure: bool = True  # False while a profiler of the user's may start
    held_bytes: Callable[[], Counter[str]] = Counter  # by callbacks, on each device
    sparse_gradients: SparseGradients | None = None
    variety: PathVariety = dataclasses.field(default_factory=PathVariety)
    remedies: Callable[[float], str] = lambda activation_bytes: ""  # for a `BudgetError`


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
        self.learns_in_dry_runs = False
        self.follows_model_state = True  # unless each state has a controller of its own
        self.holdings = Holdings()
        self._parameters, self._modules = list(context.model.parameters()), list(context.model.modules())
        self.cache = PlanCache(context.model)
        self._caches = {self.model_state_key(): self.cache}
        self._is_fixed = self._is_dry = self._knows_batch = self._has_grown = False
        self._running: ActivePlan | None = None
        self._caution = 1.0  # the share of the room that a first trace may use, which an OOM lowers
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

    def model_state_key(self) -> tuple[bool, ...]:
        return *map(_TRAINS, self._parameters), *map(_IS_TRAINING, self._modules)

    def _follow_model_state(self) -> None:
        """Switches caches, since freezing a layer or changing its mode changes what a step saves."""
        key, plan = self.model_state_key(), self.plan
        known = self._caches.pop(key, None)
        self.cache = self._caches[key] = known or PlanCache(self.context.model)
        if len(self._caches) > _MODEL_STATES_KEPT:
            del self._caches[next(iter(self._caches))]
        if known is None and self._is_fixed and plan is not None:
            self.adopt(plan, fixed=True)

    # Before the step: `begin`.

    def needs_dry_run(self, batch: Any) -> bool:
        return self._look_at(batch, is_dry=True) not in (StepState.PLANNED, StepState.PLAIN)

    def expect_new_batch(self) -> None:
        """Notes that the next dry run is on a batch that none has seen."""
        self._knows_batch = False

    def begin(self, batch: Any, is_dry: bool = False) -> RecordedStep:
        """Returns the context in which to run this batch's forward and backward."""
        self._steps, self._first_node = self._steps + 1, next_node_number()
        self.state = state = self._look_at(batch, is_dry)
        cache, active = self.cache, self._running
        self._is_dry, self.is_planning = is_dry, state is not StepState.PLANNED
        if active is None or state is StepState.RETRACE:
            # Under the plan, a step that is looked for would break the limit again.
            return self.traced_step(batch, None if cache.retraces.sought else active, is_dry)
        if state is StepState.CHECK:
            with uninterrupted():
                return self.step(active.checked_tape(cache.paths, cache.checks), self.meter(batch))
        if state is StepState.PLANNED:
            return self.step(active.planned_tape(cache.paths, cache.checks))
        self.is_planning = False
        if self._is_fixed:
            return self.step()
        largest = cache.traces.largest if self.budget.share is None else None
        if largest and (step := watched_step(*largest, self.replanner.compiler_budget)):
            return step
        self.is_planning = self._steps.bit_count() == 1 or self._steps % _MEASURE_EVERY == 0
        return self.step(None, self.meter(batch) if self.is_planning else None)

    def _look_at(self, batch: Any, is_dry: bool) -> StepState:
        self._shapes = shapes = shapes_in(batch)
        if self.follows_model_state:
            self._follow_model_state()
        cache = self.cache
        self._running, should_fit = (cache.active, True) if self._is_fixed else cache.choose(shapes)
        if (active := self._running) is None:
            return StepState.FIRST_TRACE
        may_learn = not self._knows_batch if is_dry else not self.learns_in_dry_runs
        is_due = may_learn and (cache.retraces.due > 0 or (is_dry and self.context.variety.wants_a_trace))
        if may_learn and not self._is_fixed:
            is_larger = not cache.covers(shapes) and cache.traces.growth(shapes).most > _RETRACE_GROWTH
            if is_due or is_larger or (is_dry and not should_fit):
                return StepState.RETRACE
        # A fixed plan is never traced, so its new layers are checked instead.
        is_checked = not is_due and any(
            growth(shapes, seen).most <= _RETRACE_GROWTH for seen in active.checked
        )
        if not active.drops:  # One dry run still measures it.
            return StepState.CHECK if is_dry and not active.checked else StepState.PLAIN
        return StepState.PLANNED if is_checked else StepState.CHECK

    def step(self, tape: Tape | None = None, meter: MemoryMeter | None = None) -> RecordedStep:
        return RecordedStep(tape, meter, self.replanner.compiler_budget)

    def meter(self, batch: Any = None) -> MemoryMeter | None:
        """Returns a memory meter, or None if the user's own profiler rules one out."""
        context = self.context
        return MemoryMeter(context.model, context.optimizers(), batch) if context.can_measure else None

    def headroom_for(self, batch: Any) -> MemoryHeadroom:
        """Returns the room with the gradients counted as always allocated."""
        context = self.context
        sparse = context.sparse_gradients.sizes() if context.sparse_gradients else None
        static = static_memory(context.model, context.optimizers(), context.has_buckets, sparse)
        held = context.held_bytes()
        static = dataclasses.replace(static, others=held, present=static.present + held)
        batch_bytes = bytes_by_device(distinct_storages(tensors_in(batch)))
        return MemoryHeadroom(
            self.budget, static, batch_bytes, context.processes, self._lasting_bytes, context.remedies
        )

    def traced_step(
        self, batch: Any, active: ActivePlan | None = None, is_lean: bool = False
    ) -> RecordedStep:
        """Returns a step that is traced under `active`, or else under `FirstStepPolicy`.

        A lean one takes less memory than either, and gives no gradients worth having.
        """
        model, budget, checks = self.context.model, self.budget, self.cache.checks
        self._room, self._shapes = self.headroom_for(batch), shapes_in(batch)
        room = self._room.under(self.holdings)
        may_refuse = self.replanner.may_refuse and budget.fits_available_memory and not is_lean
        if may_refuse and (device := room.overfull_device({})):
            raise room.whole_peak_error(device, 0)  # The step would only run out of memory.
        self._ops_seen_before = len(checks.seen)
        meter = MemoryMeter(model, self.context.optimizers(), batch)
        share = 0.0 if budget.least else budget.share or 1.0
        policy = FirstStepPolicy(room.tightest(), share * self._caution)
        wanted, offloaded = (active.wanted, active.offloaded) if active else (policy, set())
        with uninterrupted():  # A tape listens for writes before it is whole.
            tape = (
                LeanTracingTape(model, batch, meter, checks)
                if is_lean
                else TracingTape(model, batch, meter, checks, wanted, offloaded)
            )
        return self.step(tape, meter if self.context.can_measure else None)

    # After backward: `finish`.

    def finish(self, step: RecordedStep) -> None:
        """Learns from the step. Call it before the optimizer, so that a refusal changes no weight."""
        tape, cache, self._nodes = step.tape, self.cache, next_node_number() - self._first_node
        if tape is None:
            self._after_plain(step)
        elif self.state is StepState.PLANNED:
            if tape.unknown_bytes > NEW_LAYERS_SHARE * cache.traces.plain_bytes:
                cache.retraces.ask_for_new_layers()
                if self.learns_in_dry_runs:  # They were kept, so the step may have passed the limit.
                    self._after_hidden_growth(StepSize(saved_elements=tape.saved_elements))
        else:
            if self.state is not StepState.CHECK or cache.traces.largest is None:
                cache.traces.saved_elements = max(cache.traces.saved_elements, tape.saved_elements)
            if self.state is not StepState.CHECK or self._is_fixed or not self._is_dry:
                cache.retraces.count_one()
                self._knows_batch = True
            cache.forget_decisions()
            self._after_check(step) if self.state is StepState.CHECK else self._after_trace(step)
        if tape is not None and not self._is_fixed:
            is_strict = self.budget.max_bytes is not None and cache.covers(self._shapes)
            if (
                tape.saved_elements
                > (_NOISE if is_strict else _HIDDEN_GROWTH) * cache.traces.saved_elements
                > 0
            ):
                self._after_hidden_growth(StepSize(saved_elements=tape.saved_elements))
            elif (
                is_strict
                and self.state is StepState.PLANNED
                and cache.has_shrunk(self._shapes, tape.saved_elements)
            ):
                # Without a layer whose output is kept, a replay is longer.
                cache.retraces.ask_for_new_layers()
        if cache.active is not None and not self._is_dry:
            self.replanner.may_refuse = False

    def has_just_grown(self) -> bool:
        """Whether a step since the last call was larger than its batch showed."""
        has_grown, self._has_grown = self._has_grown, False
        return has_grown

    def _after_hidden_growth(self, size: StepSize) -> None:
        retraces, self._has_grown = self.cache.retraces, True
        retraces.look_for(
            size._replace(nodes=self._nodes - _LIGHTNINGS_NODES)
        ) if self.budget.max_bytes is not None else retraces.ask_for_one()

    def _after_plain(self, step: RecordedStep) -> None:
        """Asks for a trace if the step grew while the batch's shapes stayed, as when a loss term sets in."""
        traces = self.cache.traces
        if isinstance(step, RoomyStep):
            if added_bytes := step.bytes_if_over():
                self._after_hidden_growth(StepSize(held_bytes=added_bytes))
            elif not step.is_still_roomy():  # The next steps are watched, and compared with a new trace.
                self.cache.retraces.ask_for_one()
        elif isinstance(step, WatchedStep):
            assert traces.largest is not None
            if traces.watched.is_too_large(step, self._shapes, *traces.largest, traces.plain_bytes):
                self._after_hidden_growth(StepSize(held_bytes=step.held_bytes))
        elif step.allocations is not None and not self._was_cudnns_search():
            measured = max(self._peaks(step.allocations).values(), default=0)
            if measured > _HIDDEN_GROWTH * traces.plain_bytes:
                self._after_hidden_growth(StepSize(held_bytes=measured))

    def _after_check(self, step: RecordedStep) -> None:
        """Notes that the plan was checked on these shapes, and gives the replanner the measured peak."""
        cache, active = self.cache, self._running
        assert active is not None and cache.plan is not None
        if self._was_cudnns_search():
            return
        active.checked.append(self._shapes)
        if step.allocations is None:
            return
        measured = self._peaks(step.allocations)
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
            trace = self.trace_of(step)
            planner, room = self.planner_for(trace), trace.room.under(self.holdings)
            size = StepSize(step.tape.saved_elements, most_held_by(planner), self._nodes)
            self._report_growth(size, planner, room)
            if self._steps > 1 or not starts_cold(self.context.model):
                self.replanner.after_trace(
                    cache, trace, planner, room, self._lacks_room_to_vary(planner, room)
                )
                return
            # A cold step's times are of no use, but its memory shows whether the budget can be met.
            if not self.replanner.fits(cache, planner, planner.plain, room):
                self.replanner.refuse_or_warn(cache, planner, planner.least, room)
        if cache.active is None:
            cache.checks.exact.clear()  # So that the next trace times the shortcuts again.
        elif cache.covers(self._shapes):
            cache.retraces.ask_for_one()

    def _lacks_room_to_vary(self, planner: Planner, room: MemoryHeadroom) -> bool:
        """Whether the step takes many paths, and this one comes close to the limit under the plan."""
        variety, active = self.context.variety, self.cache.active
        if not self._is_dry or self.budget.least or active is None:
            return False
        variety.note_path(planner.graph)
        solution = planner.following(active.drops)
        is_roomy = self.replanner.fits(self.cache, planner, solution, room, ROOMY_SHARE)
        variety.note_fit(is_roomy)
        return variety.is_large and not is_roomy

    def _report_growth(self, size: StepSize, planner: Planner, room: MemoryHeadroom) -> None:
        """Warns once of a real step that has broken the limit, or that may have and cannot be repeated."""
        retraces, running = self.cache.retraces, self._running
        is_news = retraces.sought is not None and not retraces.was_reported
        if retraces.finds(size) or (retraces.sought is None and not self._is_dry):
            if running is not None and not retraces.was_reported:
                self.replanner.warn_if_over(planner, planner.following(running.drops), room)
            retraces.was_reported = False
        elif is_news:
            retraces.was_reported = True
            warn(
                f"A step grew in a way that its batch did not show, and may have been over {self.budget}. "
                "perfkit traces the next steps before they run, to plan for the next such step."
            )

    def _was_cudnns_search(self) -> bool:
        return self._cudnn.count_step((self.model_state_key(), *map(tuple, self._shapes)))

    def _peaks(self, allocations: AllocationTrace) -> dict[str, int]:
        # Libraries allocate their workspaces in the first step, and a module's caches return in each dry run.
        if self._steps == 1 or self._is_dry:
            allocations.mark_as_static(allocations.survivors())
        return self.holdings.gradients.peaks(allocations)

    def trace_of(self, step: RecordedStep) -> StepTrace:
        """Returns the trace of the step that `traced_step` gave last."""
        assert isinstance(step.tape, TracingTape)
        if step.allocations is None:
            self._warn(_why_unmeasured(step), "unmeasured")
        cache, log, room = self.cache, step.tape.log, self._room
        graph = build_graph(log, step.allocations, cache.checks, cache.shortcut_costs)
        room.returned_bytes = step.returned_bytes
        if step.allocations is not None:
            room.take(step.allocations.static_bytes)
            if isinstance(step.tape, LeanTracingTape) and self.budget.max_bytes is not None:
                room.traced_peaks = Counter(step.allocations.reading().peak_bytes) + self.context.held_bytes()
            self._lasting_bytes |= step.allocations.static_bytes
        graph = graph.model_copy(update={"optimizer_state_share": room.costs.state_share})
        if cache.active is None:
            self.context.variety.note_path(graph)
        trace = StepTrace.of(graph, self._shapes, room, log, step.allocations)
        trace.saw_new_ops, trace.saved_elements = (
            len(cache.checks.seen) > self._ops_seen_before,
            step.tape.saved_elements,
        )
        return trace

    def planner_for(self, trace: StepTrace) -> Planner:
        levels = trace.levels.plus(trace.gradient_levels(self.holdings.gradients))
        return Planner(trace.graph, link=self.holdings.link, levels=levels)

    def limits_for(self, planner: Planner) -> list[int]:
        """Returns each device's limit on activations, for the step that `traced_step` gave last."""
        return self._limits.for_planner(planner, self._room.under(self.holdings), self.cache.traces)

    def start_from(self, trace: StepTrace, planner: Planner) -> None:
        """Plans afresh from an earlier trace, once `holdings` has been set."""
        self.cache.forget_plans()
        self.cache.traces.saved_elements, self._steps = trace.saved_elements, self._steps + 1
        self.replanner.after_trace(self.cache, trace, planner, trace.room.under(self.holdings))

    # After an OOM.

    def growth_in_backward(self) -> dict[str, int]:
        """Returns about how much each device has yet to allocate once forward has ended."""
        largest, active = self.cache.traces.largest, self._running
        return {} if largest is None or active is None else active.growth_in_backward(largest[0])

    def go_leaner(self) -> bool:
        """Makes the next steps need less memory than the last one did. False if nothing can."""
        if self._running is not None and not self.cache.retraces.sought:
            if self.cache.go_leaner_than(self._running):
                return True
            if self._is_fixed or self.cache.traces.largest is not None:
                return False
            self.cache.active = None  # A stored plan comes without leaner ones.
        was, self._caution = self._caution, 0.25 if self._caution == 1 else 0.0
        return self._caution < was and not self._is_dry

    def has_room_for_its_plan(self, batch: Any) -> bool:
        """Whether the memory that is free now would hold the plan from before the OOM."""
        room, plan = self.headroom_for(batch).under(self.holdings), self.plan
        return plan is None or room.fits_in_free_memory(plan.activation_bytes)

    def go_back(self) -> None:
        self.cache.after_oom, self._caution = None, 1.0


def _why_unmeasured(step: RecordedStep) -> str:
    if step.unreported:
        return (
            f"The allocator of {min(step.unreported)} does not report to torch's profiler, so perfkit "
            "estimates memory from the tensors' sizes, and cannot check the peak. Leave some room."
        )
    return (
        "Another torch profiler is in use, so perfkit estimates memory and cannot check the peak. "
        "Plan in a run without it, and give that plan with plan=."
    )
