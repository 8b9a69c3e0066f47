"""Decides when batches have outgrown a mix of techniques, so that another must be searched for."""

from __future__ import annotations

import math

from perfkit.core.collector import without_frames
from perfkit.core.trees import shapes_in
from perfkit.errors import BudgetError
from perfkit.formats.graph import StepGraph
from perfkit.memory.controller import Controller
from perfkit.memory.dry_runs import LeanDryRun, settle
from perfkit.memory.growth import Shapes, is_covered

SLACKS = (1.0, 0.8, 0.6)  # Each search that growth forces leaves more room, so that few are needed.
_MOST_SEARCHES = 2  # for one batch, since batches of two shapes could take turns in forcing one


class MixGrowth:
    """The searches of one fit, and the batches that they were made on."""

    def __init__(self) -> None:
        self._forced = 0
        self._searched_on: list[Shapes] = []

    def slack_for_search_on(self, dry_run: LeanDryRun) -> float:
        """Notes a search, and returns the share of the activations' room that it aims at."""
        if self._searches_that_cover(shapes := shapes_in(dry_run.batch)) < _MOST_SEARCHES:
            self._searched_on.append(shapes)
        return SLACKS[min(self._forced, len(SLACKS) - 1)]

    def settles(
        self, controller: Controller, whole: LeanDryRun, run: LeanDryRun, fits: bool, could_release: bool
    ) -> bool:
        """Settles a batch under a mix. False if another mix is needed, or may be faster.

        `run` is `whole` under that mix. One that never `fits` is the leanest already. One that
        `could_release` the gradients, and does not, has them beside its dry runs.
        """
        if fits and self._is_too_large_to_trace(controller, whole, run, could_release):
            size = _elements(shapes_in(whole.batch))  # One of another shape need not be a sign of growth.
            self._forced += all(size > _elements(each) for each in self._searched_on)
            return False
        grown, controller.replanner.may_refuse = controller.cache.plans_for_growth, fits
        try:
            settle(controller, run)
            serves = controller.cache.plans_for_growth == grown or self._forced + 1 >= len(SLACKS)
        except BudgetError as error:
            without_frames(error)
            serves = False
        finally:
            controller.replanner.may_refuse = False
        self._forced += not serves
        return serves

    def _is_too_large_to_trace(
        self, controller: Controller, whole: LeanDryRun, run: LeanDryRun, could_release: bool
    ) -> bool:
        """Where no plan is sure to fit, even a trace could pass the limit. A search begins on a few rows."""
        cache, shapes = controller.cache, shapes_in(run.batch)
        if cache.traces.largest is None:
            return False
        plan, fits = cache.choose(shapes)
        if fits and (plan is cache.active or not could_release):
            return False
        searches = self._searches_that_cover(shapes_in(whole.batch))
        if cache.traces.are_all_smaller_than(shapes):
            return searches < _MOST_SEARCHES
        return not searches and _may_grow_with_the_square(cache.traces.largest[0].graph)  # It is only longer.

    def _searches_that_cover(self, shapes: Shapes) -> int:
        return sum(is_covered(shapes, [each]) for each in self._searched_on)


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _may_grow_with_the_square(graph: StepGraph) -> bool:
    """Whether a value has two dimensions of one size, as attention's scores have."""
    return any(len(set(value.shape[1:])) < len(value.shape[1:]) for value in graph.values)
