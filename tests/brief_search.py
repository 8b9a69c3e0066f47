"""A tenth of the search for the fastest plan: any plan that fits must be exact, the fastest or not."""

from unittest import mock

from perfkit.recompute.planning import planner


def brief_search():
    shares = {name: getattr(planner, name) / 10 for name in ("_CURVE_EFFORT", "_SOLVE_EFFORT")}
    return mock.patch.multiple(planner, **shares)
