"""The process that drains a spool. MLflow's client is slow Python, and would hold training's GIL."""

from __future__ import annotations

import contextlib
import gc
import itertools
import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.tracking.locks import spool_lock
from perfkit.tracking.retries import FIRST_RETRY_S, GIVE_UP_S, TICK_S, GiveUpTimer, retry_delay
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import Trouble, diagnose
from perfkit.tracking.writer_process import HURRY

if TYPE_CHECKING:
    from perfkit.tracking.delivery import Delivery

SEND_EVERY_S = 2.0  # With the profiler's 5-second windows, a point still shows within 10 seconds.
GAVE_UP = 3
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # At Python's own pace, collecting slows the loading of MLflow.


class Writer:
    """The main loop of the writer process: it sends its spool at a fixed interval, and retries."""

    def __init__(self, folder: Path, store: Store, parent: int, orders: int, reports: int) -> None:
        self._folder, self._store = folder, store
        self._parent, self._orders, self._reports = parent, orders, reports
        self._closing, self._closed_at = threading.Event(), math.inf
        self._hurried = threading.Event()  # The process that logs wants the next try now.
        self._timer = GiveUpTimer()
        self._said: set[str] = set()
        self._trouble: Trouble | None = None  # As last reported.
        self._last_failure: Trouble | None = None
        self._failures = 0  # in a row
        self._has_run = False

    def run(self, live: bool) -> bool:
        """Sends until told to finish, or just once unless `live`. Returns whether the store has it all."""
        if live:
            threading.Thread(target=self._take_orders, daemon=True).start()
        else:
            self._close()
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(ended,), daemon=True).start()
        try:
            return self._send_until_closed(live)
        finally:
            ended.set()

    def _send_until_closed(self, live: bool) -> bool:
        # Imported late, since it takes seconds, and the spool's lock must be held by then.
        from perfkit.tracking.spool import Spool
        from perfkit.tracking.system_metrics import SystemSampler

        spool = Spool(self._folder)
        sampler = SystemSampler(spool, until=self._closing)
        from perfkit.tracking.delivery import Delivery

        def uploading(size: int) -> contextlib.AbstractContextManager[None]:
            return self._uploading(size, delivery)

        delivery = Delivery(spool, self._store, self.report, uploading, live=live)
        if live:
            sampler.start()
        self._timer.restart()
        while True:
            last_round = self._closing.is_set()
            if last_round:
                sampler.join()
            try:
                self._send_all(delivery, last_round)
            except Exception as error:
                permanent = self._note_failure(diagnose(error, self._store.uri))
                if permanent and last_round:
                    return False
                self._back_off(permanent, last_round)
                continue
            if last_round:
                if not delivery.refusal:
                    spool.remove()
                return not delivery.refusal
            if not self._closing.wait(SEND_EVERY_S):
                self._timer.restart()

    def _send_all(self, delivery: Delivery, last_round: bool) -> None:
        timer = self._timer
        if self._store.is_missing:
            timer.needs_store = False
            self._store.create()  # Takes seconds, in this process or in another job's.
            timer.restart()
        timer.needs_store = True
        if last_round:
            delivery.try_refused_again()
        while delivery.send_some():
            timer.succeeded()
        if last_round:
            delivery.end_abandoned_run()
        timer.succeeded()
        timer.needs_store, self._failures, self._last_failure = False, 0, None
        self._set_trouble(delivery.refusal)

    def _note_failure(self, trouble: Trouble) -> bool:
        """Counts a failure, and returns whether it is permanent. That takes two, as a race can cause one."""
        permanent = bool(trouble.remedy and self._last_failure and self._last_failure.remedy)
        self._timer.failed()
        self._failures, self._last_failure = self._failures + 1, trouble
        if permanent or not trouble.remedy:
            self._set_trouble(trouble)
        return permanent

    def _back_off(self, permanent: bool, last_round: bool) -> None:
        delay = retry_delay(self._failures, permanent)
        if last_round:
            time.sleep(delay)
            return
        self._hurried.clear()
        if not self._closing.wait(FIRST_RETRY_S):
            self._hurried.wait(delay - FIRST_RETRY_S)
        if self._closing.is_set():
            self._failures = 0
            self._hurried.set()

    @contextlib.contextmanager
    def _uploading(self, size: int, delivery: Delivery) -> Iterator[None]:
        """Surrounds an upload. It can take minutes, so a thread sends the points meanwhile."""
        done = threading.Event()
        sender = threading.Thread(target=self._send_records_until, args=(done, delivery), daemon=True)
        sender.start()
        try:
            with self._timer.uploading(size):
                self.report("uploading", True)
                try:
                    yield
                finally:
                    self.report("uploading", False)
        finally:
            done.set()
            sender.join()

    def _send_records_until(self, done: threading.Event, delivery: Delivery) -> None:
        last_round = (
            False  # After it, `GiveUpTimer` must be able to take any use of the CPU for the upload's.
        )
        while not (last_round or done.wait(SEND_EVERY_S)):
            last_round = self._closing.is_set()
            with contextlib.suppress(Exception):  # The records stay in the spool, for the main loop.
                while not done.is_set() and delivery.send_records():
                    pass

    def report(self, kind: str, value: Any) -> None:
        if kind == "run" and not self._has_run:  # Only once: a failing store may show the run at each try.
            self._has_run = True
            self._timer.restart()
        if kind == "notice":
            if value in self._said:
                return
            self._said.add(value)
        # Nobody may be listening, and delivery matters more than being heard.
        if not self._is_orphan():
            with contextlib.suppress(OSError):
                os.write(self._reports, json.dumps([kind, value]).encode() + b"\n")

    def _set_trouble(self, trouble: Trouble | None) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self.report("trouble", trouble)

    def _take_orders(self) -> None:
        with contextlib.suppress(OSError):
            while os.read(self._orders, 1) == HURRY:
                self._hurried.set()
        self._close()

    def _watch(self, ended: threading.Event) -> None:
        """Notices the end of the process that logs, and then gives up on a store that fails or hangs."""
        while not ended.wait(TICK_S):
            if self._is_orphan():
                self._close()
            if self._timer.has_expired():
                self._set_trouble(self._last_failure or Trouble("it does not answer"))
                if time.monotonic() >= self._closed_at + GIVE_UP_S:
                    os._exit(GAVE_UP)

    def _is_orphan(self) -> bool:
        """Whether the parent has died. Its pipes cannot tell, since forked data loaders keep them open."""
        return sys.platform != "win32" and os.getppid() != self._parent

    def _close(self) -> None:
        self._closed_at = min(self._closed_at, time.monotonic())
        self._closing.set()
        self._hurried.set()


def main(folder: str, parent: str, mode: str) -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    orders, reports = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # On Windows, a waiting read of stdin blocks imports.
    os.dup2(2, 1)  # MLflow prints.
    store = Store(os.environ["MLFLOW_TRACKING_URI"])
    # A late writer goes on with each spool that its parent names next.
    later = () if mode == "live" else map(json.loads, open(orders, "rb", closefd=False))  # noqa: SIM115
    for spool in map(Path, itertools.chain([folder], later)):
        writer, status = Writer(spool, store, int(parent), orders, reports), 1
        try:
            with spool_lock(spool, "writer").acquire(timeout=1):
                status = 0 if writer.run(live=mode == "live") else GAVE_UP
        except Exception as error:
            writer.report("trouble", diagnose(error, store.uri))
        if status:
            break
        writer.report("sent", True)
    os._exit(status)  # Unloading MLflow takes most of a second, and training is waiting.
