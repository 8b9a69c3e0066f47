"""Finds a placement of a torch model that fits in memory, or says what it would take."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from perfkit.errors import BudgetError
from perfkit.formats.graph import StepGraph
from perfkit.formats.sizes import format_size
from perfkit.placement.planning.auto import Auto
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.search import Search
from perfkit.recompute.planning.planner import Planner

_JOBS, _FEWEST_STEPS, _MOST_STEPS = 3e7, 2_000, 20_000
_PERCENT_STEP = 5
_ADVICE_MARGIN = 0.02  # The run that follows the advice measures anew, and may find a little less room.
_LEAST_SHARE_MARGIN = 1.1  # Recompute saves less once its stretches are divided among devices.


def quick_search(problem: PlacementProblem, seconds: float = 1.0) -> Search:
    """Runs the `auto` optimizer for a number of steps that takes roughly `seconds`."""
    search = Search(problem.space, problem.evaluate)
    steps = np.clip(_JOBS / problem.space.jobs_per_placement, _FEWEST_STEPS, _MOST_STEPS)
    Auto(steps=int(steps * seconds)).run(search)
    return search


def overflow_of(problem: PlacementProblem, search: Search) -> float:
    return float(problem.evaluate(search.best.genes[None]).overflow_bytes[0])


def under_budget(problem: PlacementProblem, share: float) -> PlacementProblem:
    return replace(problem, options=problem.options.model_copy(update={"checkpoint_budget": share}))


def least_share(step: StepGraph) -> float:
    """Returns the smallest checkpoint budget that the step can safely be expected to meet."""
    planner = Planner(step)
    share = max(planner.least.activation_bytes, 1) / max(planner.plain.activation_bytes, 1)
    return min(1.0, math.ceil(share * _LEAST_SHARE_MARGIN * 100) / 100)


def _fits(problem: PlacementProblem, share: float) -> bool:
    tighter = under_budget(problem, share)
    return overflow_of(tighter, quick_search(tighter)) == 0


def largest_share_that_fits(problem: PlacementProblem, least: float) -> float | None:
    lowest = round(least * 100)
    percents = [lowest, *range(lowest // _PERCENT_STEP * _PERCENT_STEP + _PERCENT_STEP, 101, _PERCENT_STEP)]
    count = bisect_left(percents, True, key=lambda percent: not _fits(problem, percent / 100))
    return percents[count - 1] / 100 if count else None


def shortfall(
    problem: PlacementProblem, search: Search, step: StepGraph, advise: Callable[[float], str]
) -> BudgetError:
    """Returns the error for a model that does not fit. `advise` says how to set a checkpoint budget."""
    outcome = problem.simulate(problem.placement_of(search.best.genes))
    worst = int(np.argmax(outcome.peak_bytes - problem.space.capacity))
    least = least_share(step)
    share = largest_share_that_fits(problem, least)
    if share is None:
        tightest = under_budget(problem, least)
        left = format_size(overflow_of(tightest, quick_search(tightest)))
        remedy = (
            f"No checkpoint budget would fit: at the smallest, about {least:g}, it is still {left} over. "
            "Add devices, or use a smaller batch, lower precision or an optimizer with less state."
        )
    elif share == 1:
        remedy = "Use --optimizer auto, which finds a placement that fits."
    else:
        if not _fits(problem, share + _ADVICE_MARGIN):
            share = max(least, round(share - _PERCENT_STEP / 100, 2))
        remedy = f"A checkpoint budget of {share:g} would fit: {advise(share)}."
    return BudgetError(
        f"No placement of {problem.graph.model} was found that fits: the best is "
        f"{format_size(outcome.overflow_bytes)} over. {problem.hardware.names()[worst]} would need "
        f"{format_size(outcome.peak_bytes[worst])}, but has {format_size(problem.space.capacity[worst])}. "
        f"{remedy}",
        outcome.peak_bytes[worst],
        share,
    )
