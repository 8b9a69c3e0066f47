"""Starts the writer of a spool, and hears from it, without importing MLflow."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.tracking.store import FAIL_FAST, Store
from perfkit.tracking.trouble import Trouble

if TYPE_CHECKING:
    from perfkit.tracking.spool import Spool

HURRY, FINISH = b"!", b"."
_LAST_REPORTS_S, _POLL_S = 5.0, 0.01
# A scheduler signals every process of a job. The writer leaves by itself once its work is done.
_BOOTSTRAP = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.path.append(sys.argv[1])
from perfkit.tracking.writer import main
main(*sys.argv[2:])
"""
_DETACHED: dict[str, Any]  # from the terminal, and so from its Ctrl-C
if sys.platform == "win32":
    _DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
else:
    _DETACHED = {"start_new_session": True}


class WriterProcess:
    """A running writer, as the process that started it sees it."""

    _last_order = FINISH

    def __init__(self, spool: Spool, store: Store, *, live: bool) -> None:
        """`live`: the run is going on now, so the machine's state belongs in it."""
        self._forget_reports()
        self._heard: deque[bytes] = deque()
        package_parent = Path(__file__).parents[2]
        arguments = [package_parent, spool.folder, os.getpid(), "live" if live else "late"]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=_environment(store),
            **_DETACHED,
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._reports = self._process.stdin, self._process.stdout
        # A thread, because Windows cannot poll a pipe before Python 3.12. It sleeps between reports.
        self._reader = threading.Thread(target=self._read_reports, name="perfkit-reports", daemon=True)
        try:
            self._reader.start()
        except RuntimeError:
            with self._process:
                self._process.kill()
            raise

    def _forget_reports(self) -> None:
        self.run_id: str | None = None
        self.experiment_id: str | None = None
        self.trouble: Trouble | None = None  # Why the store is failing, while it is.
        self.uploading = self.has_sent_all = False
        self.notices: list[str] = []

    def _read_reports(self) -> None:
        rest = b""
        with self._reports, contextlib.suppress(OSError):
            while chunk := self._reports.read(4096):
                *lines, rest = (rest + chunk).split(b"\n")
                self._heard += lines

    def listen(self) -> bool:
        """Takes in the writer's reports, and says whether it is still running."""
        running = self._process.poll() is None
        if not running:
            self._reader.join(_LAST_REPORTS_S)
        while self._heard:
            kind, value = _parse(self._heard.popleft())
            if kind == "run":
                self.run_id, self.experiment_id = value
            elif kind == "trouble":
                self.trouble = value and Trouble(*value)
            elif kind == "uploading":
                self.uploading = value
            elif kind == "notice":
                self.notices.append(value)
            elif kind == "sent":
                self.has_sent_all = value
        return running

    def hurry(self) -> None:
        """Has the writer open the run now, even if it is waiting to try again."""
        self._order(HURRY)

    def abandon(self) -> None:
        """Ends the writer at once. Whatever it was sending is still in the spool."""
        self._process.kill()
        self.finish()

    def finish(self) -> bool:
        """Waits until the store holds everything (True), or until the writer gives up on it."""
        # A byte, because forked data loaders hold the pipe open and no end of file would arrive.
        with self._orders:
            self._order(self._last_order)
        status = self._process.wait()
        self.listen()
        if status and not self.trouble:
            self.trouble = Trouble(f"its writer ended with status {status}")
        return status == 0

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(OSError):  # The writer has ended. Windows calls that EINVAL.
            self._orders.write(order)


class LateWriter(WriterProcess):
    """Sends spools of runs that have ended to one store, one after another, so that MLflow loads once."""

    _last_order = b""  # It ends when no more spools are named.

    def __init__(self, spool: Spool, store: Store) -> None:
        super().__init__(spool, store, live=False)

    def go_on_with(self, spool: Spool) -> bool:
        """Starts on another spool. Returns False if the writer has ended."""
        if not self.listen():
            return False
        self._forget_reports()
        self._order(json.dumps(str(spool.folder)).encode() + b"\n")
        return True

    def wait(self) -> bool:
        """Waits until the store holds the present spool (True), or until the writer gives up and ends."""
        while self.listen() and not self.has_sent_all:
            time.sleep(_POLL_S)
        if not self.has_sent_all:
            self.finish()
        return self.has_sent_all


def _parse(line: bytes) -> list[Any]:
    try:
        return json.loads(line)
    except ValueError:  # Something printed as the writer's Python started.
        return [None, None]


def _environment(store: Store) -> dict[str, str]:
    """Returns the writer's environment, which names the store, as `ps` would show a password in an argument.

    Plugins and older MLflow clients also look for their server in that variable.
    """
    own = {"OMP_NUM_THREADS": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_TRACKING_URI": store.uri}
    own["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    return FAIL_FAST | dict(os.environ) | own | _notebook_login(store)


def _notebook_login(store: Store) -> dict[str, str]:
    """Returns a Databricks notebook's login as variables, as MLflow hands it to a child process."""
    on_databricks = "dbruntime" in sys.modules or "DATABRICKS_RUNTIME_VERSION" in os.environ
    if store.scheme == "databricks" and on_databricks:
        from mlflow.utils.databricks_utils import get_databricks_env_vars

        with contextlib.suppress(Exception):  # The writer may find a login itself, and says so if not.
            return {name: str(value) for name, value in get_databricks_env_vars(store.uri).items()}
    return {}
