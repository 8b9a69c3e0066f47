"""The `check_*.py` files need several devices, so test_checks.py runs them in a process of their own.

PERFKIT_TEST_DEVICES picks the devices: "simulated" (backend.py), "cuda", or the folder of another
implementation of `sim:0` to `sim:3`, as a module `simdev`. To run one file by hand:

    PERFKIT_TEST_DEVICES=simulated pytest tests/simulated_devices/check_strategy.py
"""

import gc
import os
import sys
from importlib import import_module

import pytest
import torch

from tests.simulated_devices import backend

KIND = os.environ.get("PERFKIT_TEST_DEVICES")
if KIND == "simulated":
    backend.install(os.environ.get("PERFKIT_TEST_GUARD"))
elif KIND not in (None, "cuda"):
    sys.path.append(KIND)
    import_module("simdev")


@pytest.fixture
def devices():
    """Four devices, of which at least two differ."""
    if KIND is None:
        pytest.skip("runs from test_checks.py")
    if KIND == "cuda":
        torch.backends.cudnn.allow_tf32 = False
        present = [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cpu"]
        return (present * 4)[:4]
    return [f"sim:{index}" for index in range(4)]


@pytest.fixture
def simulated(devices):
    """backend.py, with its counters at zero."""
    if KIND != "simulated":
        pytest.skip("needs the counters of backend.py")
    gc.collect()
    backend.memory.reset()
    backend.copies.clear()
    yield backend
    backend.memory.reset()
