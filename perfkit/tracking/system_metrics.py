"""MLflow's `system/*` metrics, sampled by the writer and spooled like any others."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

import psutil

from perfkit.tracking.spool import SYSTEM, Spool, now_ms

_DEFAULT_INTERVAL_S = 10.0
_LEAST_INTERVAL_S = 1.0  # A sample's step is the run's age in whole seconds.


class SystemSampler:
    """A thread that appends the machine's CPU, disk, network and GPU use to a spool."""

    def __init__(self, spool: Spool, until: threading.Event) -> None:
        self._spool = Spool(spool.folder)
        self._stopped = until
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._monitors: list[Any] = []
        psutil.cpu_percent()  # Each reading covers the time since the one before.

    def start(self) -> None:
        from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, gpu_monitor, network_monitor

        if os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").strip().lower() in ("false", "0"):
            return
        kinds: list[Any] = [cpu_monitor.CPUMonitor, disk_monitor.DiskMonitor, network_monitor.NetworkMonitor]
        for kind in [*kinds, gpu_monitor.GPUMonitor]:
            with contextlib.suppress(Exception):  # No GPU, or no driver for it.
                self._monitors.append(kind())
        self._sample_once()
        self._thread.start()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout=1)

    def _sample(self) -> None:
        from mlflow.environment_variables import MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL as INTERVAL

        while not self._stopped.wait(max(INTERVAL.get() or _DEFAULT_INTERVAL_S, _LEAST_INTERVAL_S)):
            self._sample_once()

    def _sample_once(self) -> None:
        values: dict[str, float] = {}
        for monitor in self._monitors:
            with contextlib.suppress(Exception):
                monitor.collect_metrics()
                values |= {f"system/{key}": value for key, value in monitor.aggregate_metrics().items()}
                monitor.clear_metrics()
        with contextlib.suppress(OSError):
            self._spool.append([SYSTEM, now_ms(), values])
