"""Runs the `check_*.py` files on each kind of device."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.forked import forked_python

HERE = Path(__file__).parent
SHARED = HERE.parents[2] / "shared" / "sim_devices"
pytestmark = pytest.mark.slow


def run_checks(devices, **variables):
    checks = sorted(HERE.glob("check_*.py"))
    with mock.patch.dict(os.environ, PERFKIT_TEST_DEVICES=str(devices), **variables):
        finished = forked_python("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", *checks)
    assert " passed" in finished.stdout


def test_on_simulated_devices(tmp_path):
    """With a compiler at hand, backward runs on a thread for each device, as it does on GPUs."""
    guard = ""
    if compiler := shutil.which("g++"):
        guard, torch_folder = str(tmp_path / "guard.so"), Path(torch.__file__).parent
        build = [compiler, "-std=c++20", "-shared", "-fPIC", HERE / "guard.cpp", "-o", guard]
        subprocess.run(
            [*build, f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"], check=True
        )
    run_checks("simulated", PERFKIT_TEST_GUARD=guard)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/sim_devices is absent")
def test_on_devices_that_offer_only_the_least():
    run_checks(SHARED)


@pytest.mark.cuda
def test_on_cuda():
    run_checks("cuda")
