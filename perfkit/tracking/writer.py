"""The process that drains a spool. MLflow's client is slow Python, and would hold training's GIL."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import os
import select
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from perfkit.tracking.locks import spool_lock
from perfkit.tracking.spare_core import SpareCore
from perfkit.tracking.store import brief
from perfkit.tracking.writer_process import HURRY

SEND_EVERY_S = 3.0
RETRY_EVERY_S = 1.0
GIVE_UP_S = 9.0  # Leaves a second of the promised ten for the two processes to end.
GAVE_UP = 3
# On a crowded machine loading MLflow can take all that time, and one failure proves little.
_LEAST_FAILING_S = 2.5
_TICK_S = 0.1
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # At Python's own pace, collecting slows the loading of MLflow.
# A writer that used this little CPU in this long is waiting for the store, not starting up or uploading.
_IDLE_WINDOW_S, _IDLE_CPU_S = 3.0, 0.02


class Writer:
    def __init__(self, folder: Path, parent: int, reports: int) -> None:
        self._folder, self._parent, self._reports = folder, parent, reports
        self._closing = threading.Event()
        self._awaited = threading.Event()  # The process that logs is waiting for this one.
        self._spare_core = SpareCore(parent, self._awaited)
        self._said: set[str] = set()
        self._trouble: str | None = None
        self._failing_since = math.inf
        self._has_run = False
        self._progress_at = time.monotonic()
        self._needs_store = False  # Whether a wait now would be a wait for the store.

    def run(self, live: bool) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        self._wait_for_a_spare_core()
        from perfkit.tracking.spool import Spool
        from perfkit.tracking.system_metrics import SystemSampler

        spool = Spool(self._folder)
        sampler = SystemSampler(spool)
        from perfkit.tracking.delivery import Delivery

        delivery = Delivery(spool, self.report)
        if live:
            sampler.start()
        while True:
            last_round = self._closing.is_set()
            if last_round:
                sampler.stop()
            try:
                self._needs_store = False
                if delivery.store.is_missing:
                    delivery.store.create()  # Takes seconds, in this process or in another job's.
                    self._progress_at = time.monotonic()
                self._needs_store = True
                while delivery.send_some():
                    self._progress_at, self._failing_since = time.monotonic(), math.inf
                    if self._spare_core.training_has_all:
                        self._wait_for_a_spare_core()
                        self._needs_store = True
                if last_round:
                    delivery.end_abandoned_run()
            except Exception as error:
                self._needs_store, self._failing_since = True, min(self._failing_since, time.monotonic())
                self._set_trouble(brief(error))
                time.sleep(RETRY_EVERY_S)
                continue
            self._needs_store, self._failing_since = False, math.inf
            self._set_trouble(None)
            if last_round:
                spool.remove()
                return
            if not self._closing.wait(SEND_EVERY_S):
                self._awaited.clear()
                self._wait_for_a_spare_core()

    def _wait_for_a_spare_core(self) -> None:
        self._needs_store = False
        if not self._closing.is_set():
            self._spare_core.wait()
        self._progress_at = time.monotonic()

    def report(self, kind: str, value: Any) -> None:
        if kind == "run" and not self._has_run:  # Only once: a failing store may show the run at each try.
            self._has_run, self._progress_at = True, time.monotonic()
        if kind == "notice":
            if value in self._said:
                return
            self._said.add(value)
        # Nobody may be listening, and delivery matters more than being heard.
        with contextlib.suppress(OSError):
            os.write(self._reports, json.dumps([kind, value]).encode() + b"\n")

    def _set_trouble(self, trouble: str | None) -> None:
        if bool(trouble) != bool(self._trouble):
            self.report("trouble", trouble)
        self._trouble = trouble

    def _watch(self) -> None:
        """Notices the end of the process that logs, and then gives up on a store that fails or hangs."""
        cpu_times: deque[float] = deque(maxlen=round(_IDLE_WINDOW_S / _TICK_S))
        closed_at = None
        while True:
            if closed_at is not None:
                time.sleep(_TICK_S)
            elif self._producer_ended():
                closed_at = time.monotonic()
                self._closing.set()
                self._awaited.set()
            cpu_times.append(time.process_time())
            if not self._needs_store:
                cpu_times.clear()
            idle = len(cpu_times) == cpu_times.maxlen and cpu_times[-1] - cpu_times[0] < _IDLE_CPU_S
            failing = time.monotonic() > self._failing_since + _LEAST_FAILING_S
            if not (failing or idle) or time.monotonic() < self._progress_at + GIVE_UP_S:
                continue
            self._set_trouble(self._trouble or "it does not answer")
            if closed_at is not None and time.monotonic() >= closed_at + GIVE_UP_S:
                os._exit(GAVE_UP)

    def _producer_ended(self) -> bool:
        if not select.select([sys.stdin], [], [], _TICK_S)[0]:
            return os.getppid() != self._parent
        if os.read(sys.stdin.fileno(), 1) != HURRY:
            return True
        self._awaited.set()
        return False


def main(folder: str, parent: str, mode: str) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    reports = os.dup(1)
    os.set_blocking(reports, False)
    os.dup2(2, 1)  # MLflow prints.
    writer = Writer(Path(folder), int(parent), reports)
    try:
        with spool_lock(Path(folder), "writer").acquire(timeout=1):
            writer.run(live=mode == "live")
    except Exception as error:
        writer.report("trouble", brief(error))
        os._exit(1)
    os._exit(0)  # Unloading MLflow takes most of a second, and training is waiting.
