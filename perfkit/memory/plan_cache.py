"""The traces and plans of one model state: one set of trainable layers and of train or eval modes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.memory.active_plan import ActivePlan
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import Growth, Shapes, growth, is_covered
from perfkit.memory.watched_step import WatchedSteps
from perfkit.recompute.checked import Output, ReplayChecks
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.tape import ModulePaths
from perfkit.recompute.trace_to_graph import ShortcutCost

_TRACES_FOR_NEW_LAYERS, _MOST_TRACES_FOR_NEW_LAYERS = 4, 24
_SHRUNK = 0.97
_TRACES_FOR_GROWTH = 64  # It doubles each time that they end without finding the larger step.


@dataclass
class Traces:
    """What traced and measured steps have shown of the step's size."""

    plain_bytes: int = 0  # the activation peak without recompute, of the largest batch
    saved_elements: int = 0  # the most that autograd saved in one step
    error_bytes: int = 0  # how far measured peaks were above predicted ones
    largest: tuple[Planner, MemoryHeadroom] | None = None
    peaks: list[tuple[Shapes, int]] = field(default_factory=list)
    watched: WatchedSteps = field(default_factory=WatchedSteps)

    def add(self, shapes: Shapes, planner: Planner, room: MemoryHeadroom) -> None:
        plain = planner.plain.activation_bytes
        self.plain_bytes = max(self.plain_bytes, plain)
        self.peaks.append((shapes, plain))
        if self.largest is None or plain >= self.largest[0].plain.activation_bytes:
            self.largest = planner, room

    def are_all_smaller_than(self, shapes: Shapes) -> bool:
        return all(growth(shapes, traced).linear > 1 for traced, _ in self.peaks)

    def growth(self, shapes: Shapes) -> Growth:
        """Returns how much more memory these shapes may need than the largest batch traced."""
        assert self.largest is not None
        largest = max(self.largest[0].plain.activation_bytes, 1)
        bounds = [(growth(shapes, traced), plain / largest) for traced, plain in self.peaks]
        return Growth(*(min(max(1.0, max(g[kind], 1.0) * ratio) for g, ratio in bounds) for kind in range(2)))


class StepSize(NamedTuple):
    """A step's size, by the measures that cost almost nothing to take."""

    saved_elements: int = 0
    held_bytes: int = 0
    nodes: int = 0  # of autograd


@dataclass
class Retraces:
    """How many of the next steps must be traced, although their shapes are known."""

    due: int = 0
    due_for_new_layers: int = 0  # These stay due when the step that was sought is found.
    sought: StepSize | None = None  # of a real step that no trace has matched yet
    was_reported: bool = False
    _for_new_layers: int = 0
    _for_growth: int = _TRACES_FOR_GROWTH

    def look_for(self, size: StepSize) -> None:
        """Asks for traces until one is as large, since a step may be large only now and then."""
        self._for_growth *= 2 if self.sought is not None and not self.due else 1
        self.sought, self.due, self.was_reported = size, self._for_growth, False

    def finds(self, size: StepSize) -> bool:
        """Whether a trace of this size is the one that was looked for. That ends the search."""
        if self.sought is None or any(own < wanted for own, wanted in zip(size, self.sought, strict=True)):
            return False
        self.sought, self.due = None, self.due_for_new_layers
        return True

    def ask_for_one(self) -> None:
        self.due = max(self.due, 1)

    def ask_for_new_layers(self) -> None:
        """Asks for a few traces, since layers that were skipped before may run only now and then."""
        if self._for_new_layers < _MOST_TRACES_FOR_NEW_LAYERS:
            self.due = self.due_for_new_layers = _TRACES_FOR_NEW_LAYERS
            self._for_new_layers += self.due

    def count_one(self) -> None:
        self.due, self.due_for_new_layers = max(0, self.due - 1), max(0, self.due_for_new_layers - 1)


class PlanCache:
    """One model state's plan, with its fallbacks, its traces and its checks of each replay."""

    def __init__(self, model: nn.Module) -> None:
        self.paths, self.checks = ModulePaths(model), ReplayChecks()
        self.shortcut_costs: dict[Output, ShortcutCost] = {}
        self._last_step: tuple[Shapes, int] | None = None
        self._has_shrunk = False
        self.forget_plans()

    def forget_plans(self) -> None:
        self.traces, self.retraces = Traces(), Retraces()
        self.plan: CheckpointPlan | None = None
        self.active: ActivePlan | None = None
        self.planned_keys: set[str] = set()  # of every value that a planner has seen
        self.plans_for_growth = self.corrections = 0
        self._fallbacks: list[ActivePlan] = []  # ever leaner, for batches that the plan may not fit
        self._covered: list[Shapes] = []
        self.after_oom: ActivePlan | None = None  # a leaner plan, while memory is short

    def set_plan(self, plan: CheckpointPlan) -> None:
        self.plan, self.active, self._covered = plan, ActivePlan(plan.drops), [plan.input_shapes]

    def set_fallbacks(self, planner: Planner) -> None:
        self._fallbacks = [ActivePlan(planner.problem.drops_of(point.states)) for point in planner.curve]

    def forget_decisions(self) -> None:
        """Drops what was derived from `checks`, which may have changed."""
        for active in filter(None, (self.active, self.after_oom, *self._fallbacks)):
            active.forget_decisions()

    def never_replay(self, output: Output | None) -> bool:
        """Keeps a value from now on, and plans around it. False if it was kept already."""
        if output is None or output in self.checks.kept:
            return False
        self.checks.kept[output] = "its replay gave other values in backward"
        self.forget_decisions()
        self.retraces.ask_for_one()
        return True

    def cover(self, shapes: Shapes) -> None:
        """Notes that the plan fits these shapes."""
        self._covered.append(shapes)

    def covers(self, shapes: Shapes) -> bool:
        return is_covered(shapes, self._covered)

    def has_shrunk(self, shapes: Shapes, saved_elements: int) -> bool:
        """Whether this step is the first to have saved much less than the one before, on the same shapes."""
        last, self._last_step = self._last_step, (shapes, saved_elements)
        if self._has_shrunk or last is None or saved_elements > _SHRUNK * last[1] or last[0] != shapes:
            return False
        self._has_shrunk = True
        return True

    def choose(self, shapes: Shapes) -> tuple[ActivePlan | None, bool]:
        """Returns the fastest plan that should fit these shapes, or the leanest, and whether it fits."""
        if self.active is None or self.covers(shapes):
            return self.after_oom or self.active, True
        if self.traces.largest is None:
            return None, False
        planner, room = self.traces.largest
        if room.budget.least:
            return self.active, True
        grown = self.traces.growth(shapes)
        limits = room.limits(planner.graph.devices, self.traces.plain_bytes * grown.linear, grown.linear)
        scaled = [int((limit - self.traces.error_bytes) / grown.most) for limit in limits]
        plans = [self.active, *self._fallbacks]
        fitting = (plan for plan in plans if planner.excess(planner.following(plan.drops), scaled) <= 0)
        found = next(fitting, None)
        return self.after_oom or found or plans[-1], found is not None

    def go_leaner_than(self, failed: ActivePlan) -> bool:
        """Takes a plan about halfway from this one to the leanest. False if there is none."""
        if self.traces.largest is None or not self._fallbacks:
            return False
        planner = self.traces.largest[0]
        peak, *peaks = (planner.following(plan.drops).activation_bytes for plan in (failed, *self._fallbacks))
        if peaks[-1] >= peak:
            return False
        pairs = zip(self._fallbacks, peaks, strict=True)
        self.after_oom = next(plan for plan, own in pairs if own <= (peak + peaks[-1]) / 2)
        return True
