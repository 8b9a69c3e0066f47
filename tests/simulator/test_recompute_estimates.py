import numpy as np
import pytest

from perfkit.simulator.recompute_estimates import FlatEstimate, GreedyEstimate


def test_the_flat_estimate_limits_every_device_by_its_placements_largest_peak():
    kept, added_ms = FlatEstimate(np.array([[100, 30], [40, 40]])).at_share(0.5)
    assert kept.tolist() == [[50, 30], [20, 20]] and added_ms == 0


@pytest.mark.parametrize(
    ("share", "expected"), [(1, (100, 0)), (0.6, (60, 2)), (0.55, (50, 3)), (0, (20, 12))]
)
def test_the_greedy_estimate_drops_the_cheapest_bytes_first_and_no_more_than_it_can(share, expected):
    assert GreedyEstimate(100, [(30, 9.0), (10, 1.0), (40, 2.0)]).at_share(share) == expected
