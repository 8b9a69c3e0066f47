"""Decides how each step runs, and learns from it.

A step is traced (and a plan made or confirmed), or checked (the plan's peak and replays are verified),
or simply run. Only the last kind is left once batches stop bringing anything new.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from perfkit.errors import BudgetError, PerfkitWarning
from perfkit.formats.checkpoint_plan import CheckpointPlan, Hold
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import standing_costs
from perfkit.measure.memory import MemoryMeter, bytes_by_device
from perfkit.measure.trace_to_graph import ShortcutCost, build_graph
from perfkit.measure.tracer import TracingTape
from perfkit.planning.checkpoint.planner import Planner, Solution
from perfkit.runtime.recompute import transparency
from perfkit.runtime.recompute.checked import CheckedTape, Findings, Output
from perfkit.runtime.recompute.frugal import FrugalRule
from perfkit.runtime.recompute.tape import Decisions, ModulePaths, Tape
from perfkit.runtime.tensors import distinct_storages, shapes_in, tensors_in
from perfkit.training.checkpointing.budget import AIM, Budget, Room
from perfkit.training.checkpointing.growth import Growth, Shapes, growth
from perfkit.training.checkpointing.plans import plan_of, wanted_by
from perfkit.training.checkpointing.step import Step

_RETRACE_GROWTH = 1.1
# Each plan that growth forces leaves more room, so that there are no more than three.
_SLACK_FOR_A_SHARE, _SLACK_FOR_A_SIZE = (0.92, 0.8), (0.7, 0.45)
_CORRECTIONS = 2
_UNKNOWN_SHARE = 0.02  # of the plain peak, in ops that the plan has never seen
_SEARCH_STEPS, _MOST_SEARCH_STEPS = 4, 24


@dataclass(frozen=True)
class Setting:
    """What the controller needs to know of the training run."""

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    has_buckets: bool = False  # DDP's, which are rebuilt during the second step
    processes: int = 1  # on this host
    can_measure: bool = True  # False while a profiler of the user's may start


@dataclass(eq=False)
class Choice:
    """A set of values to drop, and how far it has been verified."""

    recompute: Mapping[str, Hold]
    wanted: dict[Output, bool] = field(init=False)
    decisions: Decisions | None = None
    checked: list[Shapes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.wanted = wanted_by(self.recompute)


@dataclass(frozen=True)
class Planned:
    plan: CheckpointPlan
    planner: Planner
    room: Room
    seconds: float


class Controller:
    def __init__(self, budget: Budget, setting: Setting) -> None:
        self.budget, self.setting = budget, setting
        self.plan: CheckpointPlan | None = None
        self.on_plan: Callable[[Planned], None] = lambda planned: None
        self.on_measured: Callable[[int], None] = lambda nbytes: None
        self.may_refuse = True  # Once training is under way, a warning takes BudgetError's place.
        self.is_planning = False
        self.compiler: float | None = None
        self.plain_bytes = 0  # of the largest batch seen
        self.solve_seconds = 0.0
        self._is_fixed = False
        self._parameters = list(setting.model.parameters())
        self._modules = list(setting.model.modules())
        self._steps = 0
        self._warned: set[str] = set()
        self._forget()

    def _forget(self) -> None:
        self._regime = self._present_regime()
        self._paths = ModulePaths(self.setting.model)
        self._findings = Findings()
        self._shortcut_costs: dict[Output, ShortcutCost] = {}
        self._mends: set[str] = set()
        self._choice: Choice | None = None
        self._fallbacks: list[Choice] = []  # the curve, for batches that the plan is not known to fit
        self._covered: list[Shapes] = []
        self._planned_keys: set[str] = set()
        self._traced: list[tuple[Shapes, int]] = []  # with their plain peaks
        self._planner: Planner | None = None  # of the largest batch
        self._room: Room | None = None
        self._error_bytes = 0  # how far measured peaks were above predicted ones
        self._corrections = self._growth_plans = self._search_steps = self._search_steps_spent = 0

    def adopt(self, plan: CheckpointPlan, fixed: bool) -> None:
        """Starts from a stored plan. A fixed one stays, whatever the batches do."""
        self.plan, self._is_fixed = plan, fixed
        self._choice = Choice(plan.recompute)
        self._covered = [plan.input_shapes]
        self.compiler, self.plain_bytes = plan.compiler_budget, plan.plain_activation_bytes
        self.may_refuse = False

    def _present_regime(self) -> tuple[list[bool], list[bool]]:
        return [p.requires_grad for p in self._parameters], [module.training for module in self._modules]

    # Before the step.

    def begin(self, batch: Any) -> Step:
        self._steps += 1
        self._shapes = shapes = shapes_in(batch)
        if (regime := self._present_regime()) != self._regime:  # Layers were frozen or thawed.
            choice, covered = self._choice, self._covered
            self._forget()
            self._regime = regime
            if self._is_fixed or self._steps == 1:
                self._choice, self._covered = choice and Choice(choice.recompute), covered
            else:
                self.plain_bytes = 0
        self._running = self._choose(shapes)
        self.is_planning = True
        if self._running is None or self._needs_trace(shapes):
            return self.traced_step(batch, self._running)
        choice = self._running
        if not choice.recompute:
            self.is_planning = False
            return Step(compiler=self.compiler)
        if self._search_steps or not any(growth(shapes, s).most <= _RETRACE_GROWTH for s in choice.checked):
            tape = CheckedTape(self._paths, self._findings, choice.wanted)
            return Step(
                tape, self._meter(batch, self.setting.can_measure), transparency.ALL_MENDS, self.compiler
            )
        self.is_planning = False
        if choice.decisions is None:
            choice.decisions = self._findings.decisions(choice.wanted)
        return Step(Tape(self._paths, choice.decisions), mends=self._mends, compiler=self.compiler)

    def traced_step(self, batch: Any, choice: Choice | None = None) -> Step:
        model, setting = self.setting.model, self.setting
        costs = standing_costs(model, setting.optimizers(), setting.has_buckets)
        batch_bytes = bytes_by_device(distinct_storages(tensors_in(batch)))
        self._step_room = room = Room(self.budget, costs, batch_bytes, setting.processes)
        if self.may_refuse and self.budget.fits_what_there_is and (device := room.overfull_device({})):
            raise room.whole_peak_error(device, 0)  # The step would only run out of memory.
        self._known_ops = len(self._findings.seen)
        meter = MemoryMeter(model, setting.optimizers(), batch)
        rule = FrugalRule(room.tightest(), 0.0 if self.budget.least else self.budget.share or 1.0)
        tape = TracingTape(model, batch, meter, self._findings, choice.wanted if choice else rule)
        return Step(tape, meter if setting.can_measure else None, transparency.ALL_MENDS, self.compiler)

    def _meter(self, batch: Any, wanted: bool) -> MemoryMeter | None:
        return MemoryMeter(self.setting.model, self.setting.optimizers(), batch) if wanted else None

    def _is_covered(self, shapes: Shapes) -> bool:
        return self._is_fixed or any(growth(shapes, covered).most <= 1 for covered in self._covered)

    def _growth(self, shapes: Shapes) -> Growth:
        """Over the largest batch traced."""
        assert self._planner is not None
        largest = max(self._planner.plain.activation_bytes, 1)
        bounds = [(growth(shapes, traced), plain / largest) for traced, plain in self._traced]
        return Growth(*(min(max(1.0, max(g[kind], 1.0) * ratio) for g, ratio in bounds) for kind in range(2)))

    def _choose(self, shapes: Shapes) -> Choice | None:
        """None where nothing is known to fit, which calls for the frugal rule."""
        if self._choice is None or self._is_covered(shapes):
            return self._choice
        if self._planner is None or self._room is None:
            return None
        if self.budget.least:
            return self._choice
        grown = self._growth(shapes)
        limits = self._room.limits(self._planner.graph.devices, self.plain_bytes * grown.linear, grown.linear)
        scaled = [int((limit - self._error_bytes) / grown.most) for limit in limits]
        choices = [self._choice, *self._fallbacks]
        fitting = (
            c for c in choices if self._planner.excess(self._planner.following(c.recompute), scaled) <= 0
        )
        return next(fitting, choices[-1])

    def _needs_trace(self, shapes: Shapes) -> bool:
        if self._is_fixed:
            return False
        if self._search_steps:
            return True
        return not self._is_covered(shapes) and self._growth(shapes).most > _RETRACE_GROWTH

    # After it.

    def finish(self, step: Step) -> None:
        tape = step.tape
        if tape is None or step.recording is None:
            return
        self._mends |= step.recording.mends_used
        if isinstance(tape, CheckedTape):
            self._search_steps = max(0, self._search_steps - 1)
            for choice in (self._choice, *self._fallbacks):
                if choice is not None:
                    choice.decisions = None
        if isinstance(tape, TracingTape):
            if tape.log.nodes:  # Without a backward pass there is nothing to plan.
                self._learn(self.planner_for(step))
        elif isinstance(tape, CheckedTape):
            self._check_peak(step)
        elif (
            tape.unknown_bytes > _UNKNOWN_SHARE * self.plain_bytes
            and self._search_steps_spent < _MOST_SEARCH_STEPS
        ):
            self._search_steps = _SEARCH_STEPS  # Layers ran that were skipped before: look for them.
            self._search_steps_spent += _SEARCH_STEPS

    def planner_for(self, step: Step) -> Planner:
        assert isinstance(step.tape, TracingTape)
        if step.ledger is None:
            self._warn(
                "unmeasured",
                "Another torch profiler is in use, so perfkit estimates memory and cannot check the peak. "
                "Plan in a run without it, and give that plan with plan=.",
            )
        graph = build_graph(step.tape.log, step.ledger, self._findings, self._shortcut_costs)
        return Planner(graph.model_copy(update={"optimizer_state_share": self._step_room.costs.state_share}))

    def limits_for(self, planner: Planner, room: Room | None = None) -> list[int]:
        plain_bytes = max(self.plain_bytes, planner.plain.activation_bytes)
        limits = (room or self._step_room).limits(planner.graph.devices, plain_bytes)
        return [limit - self._error_bytes for limit in limits]

    def _learn(self, planner: Planner) -> None:
        room, plain = self._step_room, planner.plain.activation_bytes
        self.plain_bytes = max(self.plain_bytes, plain)
        self._traced.append((self._shapes, plain))
        if self._planner is None or plain >= self._planner.plain.activation_bytes:
            self._planner, self._room = planner, room
        if self._choice is None:
            self._solve(planner, room, 1.0)
        elif len(self._findings.seen) > self._known_ops and self._has_new_values(planner):
            self._solve(planner, room, min(1.0, plain / self.plain_bytes) if self.budget.share else 1.0)
        elif (
            self.budget.least
            or planner.excess(planner.following(self._choice.recompute), self.limits_for(planner)) <= 0
        ):
            self._covered.append(self._shapes)
        elif self._growth_plans < len(_SLACK_FOR_A_SIZE):
            slacks = _SLACK_FOR_A_SHARE if self.budget.share else _SLACK_FOR_A_SIZE
            self._growth_plans += 1
            self._solve(planner, room, slacks[self._growth_plans - 1])
        elif planner is self._planner:
            self._fallbacks = [Choice(planner.problem.recompute_of(point.states)) for point in planner.curve]
            self.refuse_or_warn(planner, planner.least, room)
        self._planned_keys.update(value.key for value in planner.graph.values)
        self.may_refuse = False

    def _has_new_values(self, planner: Planner) -> bool:
        new = (v.nbytes for v in planner.graph.values if v.replay and v.key not in self._planned_keys)
        return bool(self._planned_keys) and sum(new) > _UNKNOWN_SHARE * self.plain_bytes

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
        plan = plan_of(planner, solution, self.setting.model, self.compiler, self.plain_bytes)
        if self._choice is not None:  # Decisions about layers that this step skipped still stand.
            here = {value.key for value in planner.graph.values}
            elsewhere = {key: hold for key, hold in self._choice.recompute.items() if key not in here}
            plan = plan.model_copy(update={"recompute": {**plan.recompute, **elsewhere}})
        self.plan, self._choice = plan, Choice(plan.recompute)
        self._covered = [planner.graph.input_shapes]
        self._fallbacks = [Choice(planner.problem.recompute_of(point.states)) for point in planner.curve]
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
        peaks = {device: n + self._error_bytes for device, n in planner.device_peaks(least).items()}
        if device := room.overfull_device(peaks):
            return room.whole_peak_error(device, peaks.get(device, 0))
        plain_bytes = max(self.plain_bytes, planner.plain.activation_bytes)
        share, peak = self.budget.share, max(peaks.values())
        if share is not None and share < 1 and peak > share * plain_bytes:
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
        measured = step.ledger.reading().activation_bytes
        self.on_measured(max(measured.values(), default=0))
        planner, room = self._planner, self._room
        if (
            planner is None
            or room is None
            or choice is not self._choice
            or not self._is_covered(self._shapes)
        ):
            return
        devices = planner.graph.devices
        limits = room.limits(devices, self.plain_bytes)
        over = max(measured.get(device, 0) - limit for device, limit in zip(devices, limits, strict=True))
        if over <= 0 or "unmet" in self._warned:
            return
        if self._corrections == _CORRECTIONS:
            self._warn(
                "over", f"The measured peak is {format_size(over)} over {self.budget}. Lower the budget."
            )
            return
        self._corrections += 1
        predicted_over = planner.excess(planner.following(choice.recompute), limits)
        self._error_bytes = max(self._error_bytes + over, over - predicted_over)
        self._solve(planner, room, 1.0)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, PerfkitWarning, stacklevel=2)
