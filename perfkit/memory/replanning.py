"""Decides when a new plan is needed, and makes it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from perfkit.core.warn import WarnOnce, warn
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import format_size
from perfkit.memory.budget import AIM, MemoryHeadroom
from perfkit.memory.growth import Shapes
from perfkit.memory.limits import StepLimits
from perfkit.memory.plan_cache import PlanCache
from perfkit.memory.plans import plan_of
from perfkit.memory.step_trace import StepTrace
from perfkit.recompute.planning.planner import Planner, Solution

NEW_LAYERS_SHARE = 0.02  # of the plain peak. Less in ops that no planner has seen is not worth a plan.
# Each plan that growth forces leaves more room, so that there are no more than three.
_SLACK_FOR_A_SHARE, _SLACK_FOR_A_SIZE = (0.92, 0.8), (0.7, 0.45)
_MOST_CORRECTIONS = 2


@dataclass(frozen=True)
class NewPlan:
    """A plan that was just made, with what it was made from."""

    plan: CheckpointPlan
    planner: Planner
    room: MemoryHeadroom
    seconds: float
    trace: StepTrace


class Replanner:
    """Keeps a `PlanCache`'s plan within the limits, as traces and measured peaks come in."""

    def __init__(self, model: nn.Module, limits: StepLimits, on_plan: Callable[[NewPlan], None]) -> None:
        self._model, self._limits, self._budget, self._on_plan = model, limits, limits.budget, on_plan
        self._warn = WarnOnce()
        self.may_refuse = True  # Once training is under way, a warning takes BudgetError's place.
        self.compiler_budget: float | None = None
        self.solve_seconds = 0.0
        self.stays_silent = False  # The user has been told already that the budget cannot be met.
        self.negligible_bytes = -1  # The least plan is not worth its time if it saves no more.
        self.first_slack = 1.0  # the share of the limits that the first plan aims at
        self._trace: StepTrace | None = None

    def after_trace(
        self,
        cache: PlanCache,
        trace: StepTrace,
        planner: Planner,
        room: MemoryHeadroom,
        wants_room: bool = False,
    ) -> None:
        """Takes in a traced step. It plans if there is no plan, or the step outgrows it or `wants_room`."""
        shapes, self._trace = trace.shapes, trace
        cache.traces.add(shapes, planner, room)
        if cache.active is None:
            self._solve(cache, planner, room, self.first_slack)
        elif wants_room and cache.plans_for_growth < len(_SLACK_FOR_A_SIZE):
            self._after_growth(cache, shapes, planner, room)
        elif trace.saw_new_ops and _has_new_layers(cache, planner):
            # A smaller batch's plan must leave room for the largest one.
            scale = planner.plain.activation_bytes / cache.traces.plain_bytes if self._budget.share else 1.0
            self._solve(cache, planner, room, min(1.0, scale))
        elif self._budget.least or self.fits(cache, planner, planner.following(cache.active.drops), room):
            cache.cover(shapes)
        else:
            self._after_growth(cache, shapes, planner, room)
        cache.planned_keys.update(value.key for value in planner.graph.values)

    def warn_if_over(self, planner: Planner, solution: Solution, room: MemoryHeadroom) -> None:
        """Tells of a step that has really run like this, if that broke `max_memory`."""
        peaks = planner.device_peaks(solution)
        if self._budget.max_bytes is not None and (device := room.overfull_device(peaks)):
            needed = format_size(room.whole_peak(device, peaks.get(device, 0)))
            warn(
                f"A step grew in a way that its batch did not show, and took {needed} on {device}, which is "
                f"over {self._budget}. perfkit plans for such steps from now on."
            )

    def _after_growth(self, cache: PlanCache, shapes: Shapes, planner: Planner, room: MemoryHeadroom) -> None:
        """Plans again, or prepares fallbacks, because the step has outgrown the plan."""
        slacks = _SLACK_FOR_A_SHARE if self._budget.share else _SLACK_FOR_A_SIZE
        if cache.plans_for_growth < len(slacks):
            cache.plans_for_growth += 1
            self._solve(cache, planner, room, slacks[cache.plans_for_growth - 1])
        elif cache.covers(shapes):  # Its shapes give no warning, so no fallback would be chosen.
            self._solve(cache, planner, room)
        elif cache.traces.largest and planner is cache.traces.largest[0]:
            cache.set_fallbacks(planner)
            self.refuse_or_warn(cache, planner, planner.least, room)

    def after_measuring(self, cache: PlanCache, measured: Mapping[str, int]) -> None:
        """Plans again with a lower limit if the plan's real peak was over the budget."""
        assert cache.traces.largest is not None and cache.active is not None
        (planner, room), traces = cache.traces.largest, cache.traces
        devices = planner.graph.devices
        limits = room.limits(devices, traces.plain_bytes)
        over = max(measured.get(device, 0) - limit for device, limit in zip(devices, limits, strict=True))
        if over <= 0 or self.stays_silent or "unmet" in self._warn:
            return
        if cache.corrections == _MOST_CORRECTIONS:
            message = f"The measured peak is {format_size(over)} over {self._budget}. Lower the budget."
            self._warn(message, "over")
            return
        cache.corrections += 1
        predicted_over = planner.excess(planner.following(cache.active.drops), limits)
        traces.error_bytes = max(traces.error_bytes + over, over - predicted_over)
        self._solve(cache, planner, room)

    def fits(
        self, cache: PlanCache, planner: Planner, solution: Solution, room: MemoryHeadroom, share: float = 1.0
    ) -> bool:
        """Whether the solution stays within that share of the limits."""
        limits = self._limits.for_planner(planner, room, cache.traces)
        return planner.excess(solution, limits if share == 1 else [int(n * share) for n in limits]) <= 0

    def refuse_or_warn(
        self, cache: PlanCache, planner: Planner, solution: Solution, room: MemoryHeadroom
    ) -> None:
        """Raises or warns if the solution misses the budget."""
        if self.stays_silent or (error := self._limits.error(planner, solution, room, cache.traces)) is None:
            return
        if self.may_refuse:
            raise error
        self._warn(f"Training goes on under the plan that needs the least memory. {error}", "unmet")

    def _leanest_worthwhile(self, planner: Planner) -> Solution:
        least = planner.least
        if planner.plain.activation_bytes - least.activation_bytes <= self.negligible_bytes:
            return planner.plain
        if planner.problem.link is None:
            return least
        # The least plan offloads all it can, though most copies do not lower the peak.
        return planner.solve(least.activation_bytes + max(0, self.negligible_bytes // 2))

    def _solve(self, cache: PlanCache, planner: Planner, room: MemoryHeadroom, slack: float = 1.0) -> None:
        """Makes a plan, and puts it in the cache. `slack` is the share of the limits to aim at."""
        started = time.perf_counter()
        if self._budget.least:
            solution = self._leanest_worthwhile(planner)
        elif slack == 1 and self.fits(cache, planner, planner.plain, room):
            solution = planner.plain
        else:
            floor = 1.1 * planner.least.activation_bytes  # Slack is not worth the smallest plan's cost.
            limits = self._limits.for_planner(planner, room, cache.traces)
            solution = planner.solve([int(min(n * AIM, max(n * slack, floor))) for n in limits])
        self.refuse_or_warn(cache, planner, solution, room)
        plan = plan_of(planner, solution, self._model, self.compiler_budget, cache.traces.plain_bytes)
        if cache.active is not None:  # Decisions about layers that this step skipped still stand.
            here = {value.key for value in planner.graph.values}
            elsewhere = {key: how for key, how in cache.active.drops.items() if key not in here}
            plan = plan.dropping({**plan.drops, **elsewhere})
        cache.set_plan(plan)
        cache.set_fallbacks(planner)
        self.solve_seconds = time.perf_counter() - started
        assert self._trace is not None
        self._on_plan(NewPlan(plan, planner, room, self.solve_seconds, self._trace))


def _has_new_layers(cache: PlanCache, planner: Planner) -> bool:
    new = (v.nbytes for v in planner.graph.values if v.replay and v.key not in cache.planned_keys)
    return bool(cache.planned_keys) and sum(new) > NEW_LAYERS_SHARE * cache.traces.plain_bytes
