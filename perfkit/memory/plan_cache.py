"""The traces and plans of one model state: one set of trainable layers and of train or eval modes."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.memory.active_plan import ActivePlan
from perfkit.memory.budget import MemoryHeadroom
from perfkit.memory.growth import Growth, Shapes, growth
from perfkit.recompute.checked import Output, ReplayChecks
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.tape import ModulePaths
from perfkit.recompute.trace_to_graph import ShortcutCost

_TRACES_FOR_NEW_LAYERS, _MOST_TRACES_FOR_NEW_LAYERS = 4, 24


@dataclass
class Traces:
    """What traced and measured steps have shown of the step's size."""

    plain_bytes: int = 0  # the activation peak without recompute, of the largest batch
    saved_elements: int = 0  # the most that autograd saved in one step
    error_bytes: int = 0  # how far measured peaks were above predicted ones
    largest: tuple[Planner, MemoryHeadroom] | None = None
    peaks: list[tuple[Shapes, int]] = field(default_factory=list)

    def add(self, shapes: Shapes, planner: Planner, room: MemoryHeadroom) -> None:
        plain = planner.plain.activation_bytes
        self.plain_bytes = max(self.plain_bytes, plain)
        self.peaks.append((shapes, plain))
        if self.largest is None or plain >= self.largest[0].plain.activation_bytes:
            self.largest = planner, room

    def growth(self, shapes: Shapes) -> Growth:
        """Returns how much more memory these shapes may need than the largest batch traced."""
        assert self.largest is not None
        largest = max(self.largest[0].plain.activation_bytes, 1)
        bounds = [(growth(shapes, traced), plain / largest) for traced, plain in self.peaks]
        return Growth(*(min(max(1.0, max(g[kind], 1.0) * ratio) for g, ratio in bounds) for kind in range(2)))


@dataclass
class Retraces:
    """How many of the next steps must be traced, although their shapes are known."""

    due: int = 0
    _for_new_layers: int = 0

    def ask_for_one(self) -> None:
        self.due = max(self.due, 1)

    def ask_for_new_layers(self) -> None:
        """Asks for a few traces, since layers that were skipped before may run only now and then."""
        if self._for_new_layers < _MOST_TRACES_FOR_NEW_LAYERS:
            self.due = _TRACES_FOR_NEW_LAYERS
            self._for_new_layers += self.due

    def count_one(self) -> None:
        self.due = max(0, self.due - 1)


class PlanCache:
    """One model state's plan, with its fallbacks, its traces and its checks of each replay."""

    def __init__(self, model: nn.Module) -> None:
        self.paths, self.checks = ModulePaths(model), ReplayChecks()
        self.shortcut_costs: dict[Output, ShortcutCost] = {}
        self.traces, self.retraces = Traces(), Retraces()
        self.plan: CheckpointPlan | None = None
        self.active: ActivePlan | None = None
        self.planned_keys: set[str] = set()  # of every value that a planner has seen
        self.plans_for_growth = self.corrections = 0
        self._fallbacks: list[ActivePlan] = []  # ever leaner, for batches that the plan may not fit
        self._covered: list[Shapes] = []

    def set_plan(self, plan: CheckpointPlan) -> None:
        self.plan, self.active, self._covered = plan, ActivePlan(plan.recompute), [plan.input_shapes]

    def set_fallbacks(self, planner: Planner) -> None:
        self._fallbacks = [ActivePlan(planner.problem.recompute_of(point.states)) for point in planner.curve]

    def forget_decisions(self) -> None:
        """Drops what was derived from `checks`, which may have changed."""
        for active in filter(None, (self.active, *self._fallbacks)):
            active.forget_decisions()

    def cover(self, shapes: Shapes) -> None:
        """Notes that the plan fits these shapes."""
        self._covered.append(shapes)

    def covers(self, shapes: Shapes) -> bool:
        return any(growth(shapes, covered).most <= 1 for covered in self._covered)

    def choose(self, shapes: Shapes) -> ActivePlan | None:
        """Returns the fastest plan that should fit these shapes, or None if nothing is known to."""
        if self.active is None or self.covers(shapes):
            return self.active
        if self.traces.largest is None:
            return None
        planner, room = self.traces.largest
        if room.budget.least:
            return self.active
        grown = self.traces.growth(shapes)
        limits = room.limits(planner.graph.devices, self.traces.plain_bytes * grown.linear, grown.linear)
        scaled = [int((limit - self.traces.error_bytes) / grown.most) for limit in limits]
        plans = [self.active, *self._fallbacks]
        fitting = (plan for plan in plans if planner.excess(planner.following(plan.recompute), scaled) <= 0)
        return next(fitting, plans[-1])
