"""Tells Linux how to share the cores among the tests' processes.

Ranks wait for each other about a thousand times in a small fit. Each time, another test can get the core and
empty its cache. Long turns, and one core for a worker and all its ranks, save about a sixth of their time.
"""

import contextlib
import ctypes
import os
import platform
import struct
import sys

_SLICE_NS = 40_000_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call, which glibc wraps only since 2.41


def switch_less_often():
    """It holds for this process and for all that it starts."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            _take_long_turns()
            _keep_to_one_core()


def _take_long_turns():
    # On busy cores, gloo's polling thread would preempt the thread whose lock it needs, and then spin.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if call := _SCHED_SETATTR.get(platform.machine()):  # Before Linux 6.12, it changes nothing.
        layout = "IIQiIQQQ"  # size, policy, flags, nice, priority, time slice, deadline, period
        fields = struct.calcsize(layout), os.SCHED_BATCH, 0, os.nice(0), 0, _SLICE_NS, 0, 0
        ctypes.CDLL(None).syscall(call, 0, struct.pack(layout, *fields), 0)


def _keep_to_one_core():
    """Only one of xdist's workers does, and only where there are more of them than cores."""
    worker, cores = os.environ.get("PYTEST_XDIST_WORKER"), sorted(os.sched_getaffinity(0))
    if worker and int(os.environ["PYTEST_XDIST_WORKER_COUNT"]) > len(cores):
        os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
