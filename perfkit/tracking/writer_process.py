"""Starts the writer of a spool, and hears from it, without importing MLflow."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from perfkit.tracking.store import FAIL_FAST

if TYPE_CHECKING:
    from perfkit.tracking.spool import Spool

HURRY, FINISH = b"!", b"."
# A scheduler signals every process of a job. The writer leaves by itself once its work is done.
_BOOTSTRAP = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.path.append(sys.argv[1])
from perfkit.tracking.writer import main
main(*sys.argv[2:])
"""


class WriterProcess:
    def __init__(self, spool: Spool, *, live: bool) -> None:
        """`live`: the run is going on now, so the machine's state belongs in it."""
        self.run_id: str | None = None
        self.experiment_id: str | None = None
        self.trouble: str | None = None  # Why the store is failing, while it is.
        self.notices: list[str] = []
        self._heard = b""
        self._hurried = False
        package_parent = Path(__file__).parents[2]
        arguments = [package_parent, spool.folder, os.getpid(), "live" if live else "late"]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=FAIL_FAST
            | dict(os.environ)
            | {"OMP_NUM_THREADS": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"},
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._reports = self._process.stdin, self._process.stdout
        os.set_blocking(self._reports.fileno(), False)

    def listen(self) -> bool:
        """Takes in the writer's reports, and says whether it is still running."""
        running = self._process.poll() is None
        *lines, self._heard = (self._heard + (self._reports.read() or b"")).split(b"\n")
        for kind, value in map(json.loads, lines):
            if kind == "run":
                self.run_id, self.experiment_id = value
            elif kind == "trouble":
                self.trouble = value
            else:
                self.notices.append(value)
        return running

    def hurry(self) -> None:
        """Has the writer open the run now, even if training has every core."""
        if not self._hurried:
            self._hurried = True
            with contextlib.suppress(BrokenPipeError):
                self._orders.write(HURRY)

    def abandon(self) -> None:
        """Ends the writer at once. Whatever it was sending is still in the spool."""
        self._process.kill()
        self.finish()

    def finish(self) -> bool:
        """Waits until the store holds everything (True), or until the writer gives up on it."""
        # A byte, because forked data loaders hold the pipe open and no end of file would arrive.
        with self._orders, contextlib.suppress(BrokenPipeError):
            self._orders.write(FINISH)
        with self._reports:
            status = self._process.wait()
            self.listen()
        if status and not self.trouble:
            self.trouble = f"its writer ended with status {status}"
        return status == 0
