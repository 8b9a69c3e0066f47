"""When the writer may use the CPU without slowing training.

Where torch's threads have every core, each second that the writer takes stops them all for as long.
A low priority would not do: it cannot be raised again for when `fit` waits on the writer.
"""

from __future__ import annotations

import os
import threading
import time

import psutil

BUSY_WAIT_S = 30.0  # While other processes have the cores, training among them.
TRAINING_WAIT_S = 300.0  # While training alone has them all.
_CPU_SHARE = 0.012  # of the run's age, which the writer may take from training meanwhile
_LOOK_S = 0.5
_LULL_S = 5.0  # Training that had every core will want them again after a shorter pause.


class SpareCore:
    def __init__(self, parent: int, awaited: threading.Event) -> None:
        self._parent, self._awaited = parent, awaited
        self._born = time.monotonic()
        self._has_run = False
        self.training_has_all = False  # as of the last wait

    def wait(self) -> None:
        """Until a core is idle, the process that logs waits for the writer, or it has been long enough."""
        began = time.monotonic()
        # Loading MLflow takes seconds of CPU, so the first wait is the longest.
        affordable = self._born + time.process_time() / _CPU_SHARE if self._has_run else float("inf")
        deadline, self._has_run, self.training_has_all = began + BUSY_WAIT_S, True, False
        before, idle_for = self._reading(), 0.0
        while time.monotonic() < deadline and not self._awaited.wait(_LOOK_S):
            now = self._reading()
            seconds, idle, trained = (later - earlier for later, earlier in zip(now, before, strict=True))
            before = now
            idle_for = idle_for + seconds if idle > seconds / 2 else 0.0
            if idle_for > (_LULL_S if self.training_has_all else 0):
                self.training_has_all = False
                return
            if trained > 0.75 * seconds * len(_cores()):
                self.training_has_all = True
                deadline = min(affordable, began + TRAINING_WAIT_S)

    def _reading(self) -> tuple[float, float, float]:
        """Seconds: on the clock, idle on the cores that this process may use, and used by training."""
        cores = _cores()
        idle = sum(core.idle for index, core in enumerate(psutil.cpu_times(percpu=True)) if index in cores)
        try:
            trained = sum(psutil.Process(self._parent).cpu_times()[:2])
        except psutil.Error:
            trained = 0.0
        return time.monotonic(), idle, trained


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
