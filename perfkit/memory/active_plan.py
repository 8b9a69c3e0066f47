"""A recompute plan in use: it makes the tape for each step that follows it."""

from __future__ import annotations

from dataclasses import dataclass, field

from perfkit.formats.checkpoint_plan import Drops, split_key
from perfkit.memory.growth import Shapes
from perfkit.recompute.checked import CheckedTape, Output, ReplayChecks
from perfkit.recompute.planning.planner import Planner
from perfkit.recompute.tape import Decisions, ModulePaths, Tape


@dataclass(eq=False)
class ActivePlan:
    """The values that a plan drops, and the batch shapes on which it has been checked."""

    drops: Drops
    wanted: dict[Output, bool] = field(init=False)  # whether each stays once it is back
    offloaded: set[Output] = field(init=False)
    decisions: Decisions | None = None  # the part of it that is known to replay exactly
    checked: list[Shapes] = field(default_factory=list)
    _growth: dict[str, int] | None = None

    def __post_init__(self) -> None:
        self.wanted = {split_key(key): how != "on demand" for key, how in self.drops.items()}
        self.offloaded = {split_key(key) for key, how in self.drops.items() if how == "offloaded"}

    def checked_tape(self, paths: ModulePaths, checks: ReplayChecks) -> CheckedTape:
        return CheckedTape(paths, checks, self.wanted, self.offloaded)

    def planned_tape(self, paths: ModulePaths, checks: ReplayChecks) -> Tape:
        if self.decisions is None:
            self.decisions = checks.decisions(self.wanted, self.offloaded)
        return Tape(paths, self.decisions)

    def growth_in_backward(self, planner: Planner) -> dict[str, int]:
        if self._growth is None:
            kept = planner.kept_bytes(solution := planner.following(self.drops))
            self._growth = {device: peak - kept for device, peak in planner.device_peaks(solution).items()}
        return self._growth

    def forget_decisions(self) -> None:
        """Drops what was derived from the checks, which may have changed."""
        self.decisions = None
