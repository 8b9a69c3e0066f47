"""The state of Python's and NumPy's generators is read again after any draw, however small."""

import random

import numpy as np
import pytest

from perfkit.core.host_rng import host_state, set_host_state

DRAWS = {
    "a float": random.random,
    "a bit": lambda: random.getrandbits(1),
    "gauss, which keeps its second number": random.gauss,
    "NumPy's float": np.random.rand,
    "NumPy's normal, which keeps its second number": np.random.randn,
    "a whole turn of NumPy's words": lambda: np.random.bytes(4 * 624),
}


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64, np.random.Philox])
def _any_bit_generator(request):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param(0))
    yield
    np.random.set_bit_generator(usual)


@pytest.mark.usefixtures("_any_bit_generator")
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_draw_changes_the_state_and_is_drawn_again_from_it(draw):
    for _ in range(3):
        before = host_state()
        assert host_state() == before
        drawn, after = draw(), host_state()
        assert after != before
        set_host_state(before)
        assert host_state() == before and draw() == drawn and host_state() == after


def test_a_state_that_has_not_changed_is_not_read_again():
    assert host_state() is host_state()
