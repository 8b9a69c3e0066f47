"""What steps have shown so far, for one set of trainable layers and module modes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from perfkit.formats.checkpoint_plan import CheckpointPlan, Hold
from perfkit.measure.trace_to_graph import ShortcutCost
from perfkit.planning.checkpoint.planner import Planner
from perfkit.runtime.recompute.checked import Findings, Output
from perfkit.runtime.recompute.tape import Decisions, ModulePaths
from perfkit.training.checkpointing.budget import Room
from perfkit.training.checkpointing.growth import Growth, Shapes, growth
from perfkit.training.checkpointing.plans import wanted_by


@dataclass(eq=False)
class Choice:
    """A set of values to drop, and how far it has been verified."""

    recompute: Mapping[str, Hold]
    wanted: dict[Output, bool] = field(init=False)
    decisions: Decisions | None = None
    checked: list[Shapes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.wanted = wanted_by(self.recompute)


class Knowledge:
    def __init__(self, model: nn.Module) -> None:
        self.plain_bytes = 0  # of the largest batch seen
        self.saved_elements = 0  # the most in a checked step
        self.paths = ModulePaths(model)
        self.findings = Findings()
        self.shortcut_costs: dict[Output, ShortcutCost] = {}
        self.choice: Choice | None = None
        self.fallbacks: list[Choice] = []  # the curve, for batches that the plan is not known to fit
        self.measured_shapes: set[int] = set()  # hashes of those that cuDNN has searched kernels for
        self.covered: list[Shapes] = []
        self.planned_keys: set[str] = set()
        self.traced: list[tuple[Shapes, int]] = []  # with their plain peaks
        self.planner: Planner | None = None  # of the largest batch
        self.room: Room | None = None
        self.error_bytes = 0  # how far measured peaks were above predicted ones
        self.corrections = self.growth_plans = self.search_steps = self.search_steps_spent = 0
        self.plan: CheckpointPlan | None = None

    def covers(self, shapes: Shapes) -> bool:
        return any(growth(shapes, covered).most <= 1 for covered in self.covered)

    def growth(self, shapes: Shapes) -> Growth:
        """Over the largest batch traced."""
        assert self.planner is not None
        largest = max(self.planner.plain.activation_bytes, 1)
        bounds = [(growth(shapes, traced), plain / largest) for traced, plain in self.traced]
        return Growth(*(min(max(1.0, max(g[kind], 1.0) * ratio) for g, ratio in bounds) for kind in range(2)))

    def choose(self, shapes: Shapes) -> Choice | None:
        """None where nothing is known to fit, which calls for the frugal rule."""
        if self.choice is None or self.covers(shapes):
            return self.choice
        if self.planner is None or self.room is None:
            return None
        if self.room.budget.least:
            return self.choice
        grown = self.growth(shapes)
        limits = self.room.limits(self.planner.graph.devices, self.plain_bytes * grown.linear, grown.linear)
        scaled = [int((limit - self.error_bytes) / grown.most) for limit in limits]
        choices = [self.choice, *self.fallbacks]
        fitting = (
            c for c in choices if self.planner.excess(self.planner.following(c.recompute), scaled) <= 0
        )
        return next(fitting, choices[-1])
