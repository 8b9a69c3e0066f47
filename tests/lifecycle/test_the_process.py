"""Ctrl-C at any moment, and a fit under a ulimit, leave the process as it was found."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from perfkit import ActivationCheckpointing, StepProfiler
from perfkit._torch import dispatch, profiler
from tests.support.budgets import Task, rows, stack, train


class Interrupted(Task):
    def __init__(self, moment):
        super().__init__(stack(depth=2))
        self.moments_left = moment

    def named_modules(self, *args, **kwargs):
        if torch.autograd._profiler_enabled():
            self.moments_left -= 1
            if not self.moments_left:
                signal.raise_signal(signal.SIGINT)
        return super().named_modules(*args, **kwargs)


def test_ctrl_c_in_a_measured_step_leaves_nothing_on(request):
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    for moment in range(1, 40, 2):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        task = Interrupted(moment)
        try:
            train(
                lambda task=task: task,
                rows(2, 64),
                ActivationCheckpointing("min"),
                measure=False,
                extra=[StepProfiler()],
            )
        except (SystemExit, KeyboardInterrupt, NameError):  # Lightning 2.4 calls `exit`, which may not exist.
            assert not profiler.is_running() and not dispatch.dispatch_modes() and sys.getprofile() is None
            assert "data" not in vars(torch.Tensor)
        else:
            assert task.moments_left > 0 and moment > 5
            break


THRESHOLD = """
from perfkit.measure import heap
with heap.tensors_mapped_apart(room=2**30):
    assert heap._is_mapped(2**18)
print(*(heap._is_mapped(size * 2**20) for size in (1, 3, 30)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
@pytest.mark.parametrize(
    ("setting", "mapped"),
    [(2**17, "True True True"), (2**21, "False True True"), (None, "False False False")],
)
def test_the_users_malloc_threshold_is_put_back(setting, mapped):
    variables = os.environ | ({"MALLOC_MMAP_THRESHOLD_": str(setting)} if setting else {})
    assert (
        subprocess.check_output([sys.executable, "-c", THRESHOLD], env=variables, text=True).strip() == mapped
    )
