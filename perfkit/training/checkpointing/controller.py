"""Decides how each step runs, and learns from it.

A step is traced (and a plan made or confirmed), or checked (the plan's peak and replays are verified),
or simply run. Only the last kind is left once batches stop bringing anything new.
"""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from perfkit.errors import BudgetError, PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import standing_costs
from perfkit.measure.cold_steps import cudnn_searches, starts_cold
from perfkit.measure.memory import Ledger, MemoryMeter, bytes_by_device
from perfkit.measure.trace_to_graph import build_graph
from perfkit.measure.tracer import TracingTape
from perfkit.planning.checkpoint.planner import Planner, Solution
from perfkit.runtime.recompute.checked import CheckedTape
from perfkit.runtime.recompute.frugal import FrugalRule
from perfkit.runtime.recompute.tape import Tape
from perfkit.runtime.tensors import distinct_storages, shapes_in, tensors_in
from perfkit.training.checkpointing.budget import AIM, Budget, Room
from perfkit.training.checkpointing.growth import Shapes, growth
from perfkit.training.checkpointing.knowledge import Choice, Knowledge
from perfkit.training.checkpointing.plans import plan_of
from perfkit.training.checkpointing.step import Step

_RETRACE_GROWTH = 1.1
_HIDDEN_GROWTH = 1.25  # more than a batch that was not traced can have grown
# Each plan that growth forces leaves more room, so that there are no more than three.
_SLACK_FOR_A_SHARE, _SLACK_FOR_A_SIZE = (0.92, 0.8), (0.7, 0.45)
_CORRECTIONS = 2
_REGIMES_REMEMBERED = 8
_LOOK_EVERY = 256  # steps, after looking at each power of two, while nothing is dropped
_UNKNOWN_SHARE = 0.02  # of the plain peak, in ops that the plan has never seen
_MOST_SKIPPED = 3  # measured steps in a row, for cuDNN's search. Then it is part of every step.
_SEARCH_STEPS, _MOST_SEARCH_STEPS = 4, 24


@dataclass(frozen=True)
class Setting:
    """What the controller needs to know of the training run."""

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    has_buckets: bool = False  # DDP's, which are rebuilt during the second step
    processes: int = 1  # on this host
    can_measure: bool = True  # False while a profiler of the user's may start


@dataclass(frozen=True)
class Planned:
    plan: CheckpointPlan
    planner: Planner
    room: Room
    seconds: float


class Controller:
    def __init__(self, budget: Budget, setting: Setting) -> None:
        self.budget, self.setting = budget, setting
        self.on_plan: Callable[[Planned], None] = lambda planned: None
        self.on_measured: Callable[[int], None] = lambda nbytes: None
        self.may_refuse = True  # Once training is under way, a warning takes BudgetError's place.
        self.insists_on_share = True
        self.insists_on_margin = False
        self.is_planning = False
        self.compiler: float | None = None
        self.solve_seconds = 0.0
        self._is_fixed = False
        self._parameters = list(setting.model.parameters())
        self._modules = list(setting.model.modules())
        self._steps = self._skipped = 0
        self._standing_bytes = Counter[str]()
        self._warned: set[str] = set()
        self.known = Knowledge(setting.model)
        self._by_regime = {self._regime(): self.known}

    @property
    def plan(self) -> CheckpointPlan | None:
        return self.known.plan

    def adopt(self, plan: CheckpointPlan, fixed: bool) -> None:
        """Starts from a stored plan. A fixed one stays, whatever the batches do."""
        self.known.plan, self._is_fixed = plan, fixed
        self.known.choice = Choice(plan.recompute)
        self.known.covered = [plan.input_shapes]
        self.compiler, self.known.plain_bytes = plan.compiler_budget, plan.plain_activation_bytes
        self.may_refuse = False

    def _regime(self) -> tuple[bool, ...]:
        return *(p.requires_grad for p in self._parameters), *(module.training for module in self._modules)

    def _enter_regime(self) -> None:
        """Freezing a layer or switching its mode changes what a step saves."""
        regime, plan = self._regime(), self.plan
        known = self._by_regime.pop(regime, None)
        self.known = self._by_regime[regime] = known or Knowledge(self.setting.model)
        if len(self._by_regime) > _REGIMES_REMEMBERED:
            del self._by_regime[next(iter(self._by_regime))]
        if known is None and self._is_fixed and plan is not None:
            self.adopt(plan, fixed=True)

    # Before the step.

    def begin(self, batch: Any) -> Step:
        self._steps += 1
        self._shapes = shapes = shapes_in(batch)
        self._enter_regime()
        self._running = self.known.choice if self._is_fixed else self.known.choose(shapes)
        self.is_planning = True
        if self._running is None or self._needs_trace(shapes):
            return self.traced_step(batch, self._running)
        choice = self._running
        if not choice.recompute:
            self.is_planning = self._steps.bit_count() == 1 or self._steps % _LOOK_EVERY == 0
            looks = self.is_planning and self.setting.can_measure and not self._is_fixed
            return Step(meter=self._meter(batch, looks), compiler=self.compiler)
        known = self.known
        is_checked = any(growth(shapes, checked).most <= _RETRACE_GROWTH for checked in choice.checked)
        if known.search_steps or not is_checked:
            tape = CheckedTape(known.paths, known.findings, choice.wanted)
            meter = self._meter(batch, self.setting.can_measure)
            return Step(tape, meter, self.compiler)
        self.is_planning = False
        if choice.decisions is None:
            choice.decisions = self.known.findings.decisions(choice.wanted)
        return Step(Tape(self.known.paths, choice.decisions), compiler=self.compiler)

    def room_for(self, batch: Any) -> Room:
        setting = self.setting
        costs = standing_costs(setting.model, setting.optimizers(), setting.has_buckets)
        batch_bytes = bytes_by_device(distinct_storages(tensors_in(batch)))
        return Room(self.budget, costs, batch_bytes, setting.processes, self._standing_bytes)

    def traced_step(self, batch: Any, choice: Choice | None = None) -> Step:
        model, setting = self.setting.model, self.setting
        self._step_room = room = self.room_for(batch)
        if self.may_refuse and self.budget.fits_what_there_is and (device := room.overfull_device({})):
            raise room.whole_peak_error(device, 0)  # The step would only run out of memory.
        self._known_ops = len(self.known.findings.seen)
        meter = MemoryMeter(model, setting.optimizers(), batch)
        rule = FrugalRule(room.tightest(), 0.0 if self.budget.least else self.budget.share or 1.0)
        tape = TracingTape(model, batch, meter, self.known.findings, choice.wanted if choice else rule)
        return Step(tape, meter if setting.can_measure else None, self.compiler)

    def _meter(self, batch: Any, wanted: bool) -> MemoryMeter | None:
        return MemoryMeter(self.setting.model, self.setting.optimizers(), batch) if wanted else None

    def _needs_trace(self, shapes: Shapes) -> bool:
        if self._is_fixed:
            return False
        if self.known.search_steps:
            return True
        return not self.known.covers(shapes) and self.known.growth(shapes).most > _RETRACE_GROWTH

    # After it.

    def finish(self, step: Step) -> None:
        tape = step.tape
        is_search = (step.ledger is not None or isinstance(tape, CheckedTape)) and self._was_cudnns_search()
        if tape is None or step.recording is None:
            if not is_search:
                self._watch_growth(step)
            return
        if isinstance(tape, CheckedTape):
            if isinstance(tape, TracingTape) or self.known.planner is None:
                self.known.saved_elements = max(self.known.saved_elements, tape.saved_elements)
            self.known.search_steps = max(0, self.known.search_steps - 1)
            for choice in (self.known.choice, *self.known.fallbacks):
                if choice is not None:
                    choice.decisions = None
        if isinstance(tape, TracingTape):
            if tape.log.nodes:  # Without backward there is nothing to plan.
                self._after_trace(step, is_search)
        elif isinstance(tape, CheckedTape):
            if not is_search:
                self._check_peak(step)
        elif (
            tape.unknown_bytes > _UNKNOWN_SHARE * self.known.plain_bytes
            and self.known.search_steps_spent < _MOST_SEARCH_STEPS
        ):
            self.known.search_steps = _SEARCH_STEPS  # Layers ran that were skipped before: look for them.
            self.known.search_steps_spent += _SEARCH_STEPS

        if not self._is_fixed and tape.saved_elements > _HIDDEN_GROWTH * self.known.saved_elements > 0:
            self.known.search_steps = max(self.known.search_steps, 1)

    def _watch_growth(self, step: Step) -> None:
        """A step can grow while its batch's shapes stay, as when a loss term sets in or the batch is text."""
        if step.ledger is not None and not (self.setting.has_buckets and self._steps <= 2):
            measured = max(self._activation_peaks(step.ledger).values(), default=0)
            if measured > _HIDDEN_GROWTH * self.known.plain_bytes:
                self.known.search_steps = 1

    def _activation_peaks(self, ledger: Ledger) -> dict[str, int]:
        if self._steps == 1:  # Under a stored plan, this is where libraries allocate their workspaces.
            ledger.book_as_standing(ledger.survivors())
        return ledger.reading().activation_bytes

    def _was_cudnns_search(self) -> bool:
        """Call once for each measured step. A batch of new shapes, or a thawed layer, starts a search."""
        if not cudnn_searches(self.setting.model):
            return False
        shapes = hash(tuple(map(tuple, self._shapes)))
        is_new = shapes not in self.known.measured_shapes
        self.known.measured_shapes.add(shapes)
        self._skipped = self._skipped + 1 if is_new else 0
        return 0 < self._skipped <= _MOST_SKIPPED

    def _after_trace(self, step: Step, is_search: bool) -> None:
        if not is_search and not (self._steps == 1 and starts_cold(self.setting.model)):
            self._learn(self.planner_for(step))
            return
        if not is_search:  # Its memory is sound, so a budget can be refused before any weight changes.
            planner = self.planner_for(step)
            if planner.excess(planner.plain, self.limits_for(planner)) > 0:
                self.refuse_or_warn(planner, planner.least, self._step_room)
        if self.known.choice is None:
            self.known.findings.exact.clear()  # So that the next trace times the shortcuts again.
        elif self.known.covers(self._shapes):
            self.known.search_steps = max(self.known.search_steps, 1)

    def planner_for(self, step: Step) -> Planner:
        assert isinstance(step.tape, TracingTape)
        if step.unreported:
            self._warn(
                "unmeasured",
                f"The allocator of {min(step.unreported)} does not report to torch's profiler, so perfkit "
                "estimates memory from the tensors' sizes, and cannot check the peak. Leave some room.",
            )
        elif step.ledger is None:
            self._warn(
                "unmeasured",
                "Another torch profiler is in use, so perfkit estimates memory and cannot check the peak. "
                "Plan in a run without it, and give that plan with plan=.",
            )
        graph = build_graph(step.tape.log, step.ledger, self.known.findings, self.known.shortcut_costs)
        if step.ledger is not None:
            standing = step.ledger.standing_bytes
            if self.setting.has_buckets and self._steps == 2:  # The new ones only replace the old.
                trained = (parameter for parameter in self._parameters if parameter.requires_grad)
                standing = standing - bytes_by_device(distinct_storages(trained))
            self._step_room.take(standing)
            self._standing_bytes |= standing
        return Planner(graph.model_copy(update={"optimizer_state_share": self._step_room.costs.state_share}))

    def limits_for(self, planner: Planner, room: Room | None = None) -> list[int]:
        plain_bytes = max(self.known.plain_bytes, planner.plain.activation_bytes)
        limits = (room or self._step_room).limits(planner.graph.devices, plain_bytes)
        return [limit - self.known.error_bytes for limit in limits]

    def _learn(self, planner: Planner) -> None:
        room, plain = self._step_room, planner.plain.activation_bytes
        self.known.plain_bytes = max(self.known.plain_bytes, plain)
        self.known.traced.append((self._shapes, plain))
        if self.known.planner is None or plain >= self.known.planner.plain.activation_bytes:
            self.known.planner, self.known.room = planner, room
        if self.known.choice is None:
            self._solve(planner, room, 1.0)
        elif len(self.known.findings.seen) > self._known_ops and self._has_new_values(planner):
            self._solve(planner, room, min(1.0, plain / self.known.plain_bytes) if self.budget.share else 1.0)
        elif (
            self.budget.least
            or planner.excess(planner.following(self.known.choice.recompute), self.limits_for(planner)) <= 0
        ):
            self.known.covered.append(self._shapes)
        elif self.known.growth_plans < len(_SLACK_FOR_A_SIZE):
            slacks = _SLACK_FOR_A_SHARE if self.budget.share else _SLACK_FOR_A_SIZE
            self.known.growth_plans += 1
            self._solve(planner, room, slacks[self.known.growth_plans - 1])
        elif self.known.covers(self._shapes):  # Its shapes give no warning, so no fallback would be chosen.
            self._solve(planner, room, 1.0)
        elif planner is self.known.planner:
            self.known.fallbacks = [
                Choice(planner.problem.recompute_of(point.states)) for point in planner.curve
            ]
            self.refuse_or_warn(planner, planner.least, room)
        self.known.planned_keys.update(value.key for value in planner.graph.values)
        self.may_refuse = False

    def _has_new_values(self, planner: Planner) -> bool:
        new = (v.nbytes for v in planner.graph.values if v.replay and v.key not in self.known.planned_keys)
        return bool(self.known.planned_keys) and sum(new) > _UNKNOWN_SHARE * self.known.plain_bytes

    def _solve(self, planner: Planner, room: Room, slack: float) -> None:
        started = time.perf_counter()
        limits = self.limits_for(planner, room)
        if self.budget.least:
            solution = planner.least
        elif slack == 1 and planner.excess(planner.plain, limits) <= 0:
            solution = planner.plain
        else:
            floor = 1.1 * planner.least.activation_bytes  # Slack is not worth the least plan's cost.
            solution = planner.solve([int(min(n * AIM, max(n * slack, floor))) for n in limits])
        self.refuse_or_warn(planner, solution, room)
        plan = plan_of(planner, solution, self.setting.model, self.compiler, self.known.plain_bytes)
        if self.known.choice is not None:  # Decisions about layers that this step skipped still stand.
            here = {value.key for value in planner.graph.values}
            elsewhere = {key: hold for key, hold in self.known.choice.recompute.items() if key not in here}
            plan = plan.model_copy(update={"recompute": {**plan.recompute, **elsewhere}})
        self.known.plan, self.known.choice = plan, Choice(plan.recompute)
        self.known.covered = [planner.graph.input_shapes]
        self.known.fallbacks = [Choice(planner.problem.recompute_of(point.states)) for point in planner.curve]
        self.solve_seconds = time.perf_counter() - started
        self.on_plan(Planned(plan, planner, room, self.solve_seconds))

    def refuse_or_warn(self, planner: Planner, least: Solution, room: Room) -> None:
        """Does nothing if the solution meets the budget."""
        if (error := self._budget_error(planner, least, room)) is None:
            return
        if self.may_refuse:
            raise error
        self._warn("unmet", f"perfkit goes on with its least plan. {error}")

    def _budget_error(self, planner: Planner, least: Solution, room: Room) -> BudgetError | None:
        peaks = {device: n + self.known.error_bytes for device, n in planner.device_peaks(least).items()}
        if device := room.overfull_device(peaks):
            return room.whole_peak_error(device, peaks.get(device, 0))
        if self.insists_on_margin and room.leaves_no_margin(peaks):
            plain_peaks = planner.device_peaks(planner.plain)
            if device := room.overfull_device(plain_peaks):  # Never refuse what would train without a plan.
                return room.whole_peak_error(device, peaks.get(device, 0))
        plain_bytes = max(self.known.plain_bytes, planner.plain.activation_bytes)
        share, peak = self.budget.share, max(peaks.values())
        if self.insists_on_share and share is not None and share < 1 and peak > share * plain_bytes:
            return room.share_error(peak, plain_bytes)
        return None

    def _check_peak(self, step: Step) -> None:
        """A prediction is not a measurement."""
        choice = self._running
        assert choice is not None
        if self.setting.has_buckets and self._steps <= 2:
            return
        choice.checked.append(self._shapes)
        if step.ledger is None:
            return
        measured = self._activation_peaks(step.ledger)
        self.on_measured(max(measured.values(), default=0))
        planner, room, plan = self.known.planner, self.known.room, self.plan
        if (
            planner is None
            and plan
            and not self._is_fixed
            and max(measured.values()) > 1.03 * plan.activation_bytes
        ):
            self.known.choice = None  # The resumed run's step is not the one that was planned.
            self.known.plain_bytes = 0
        if (
            planner is None
            or room is None
            or choice is not self.known.choice
            or not self.known.covers(self._shapes)
        ):
            return
        devices = planner.graph.devices
        limits = room.limits(devices, self.known.plain_bytes)
        over = max(measured.get(device, 0) - limit for device, limit in zip(devices, limits, strict=True))
        if over <= 0 or "unmet" in self._warned:
            return
        if self.known.corrections == _CORRECTIONS:
            self._warn(
                "over", f"The measured peak is {format_size(over)} over {self.budget}. Lower the budget."
            )
            return
        self.known.corrections += 1
        predicted_over = planner.excess(planner.following(choice.recompute), limits)
        self.known.error_bytes = max(self.known.error_bytes + over, over - predicted_over)
        self._solve(planner, room, 1.0)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, PerfkitWarning, stacklevel=2)
