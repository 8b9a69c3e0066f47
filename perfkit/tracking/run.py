"""An MLflow run as the process that logs sees it: calls append to a spool, and never wait or raise."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from perfkit.core.warn import WarnOnce
from perfkit.errors import PerfkitError
from perfkit.formats.sizes import MIB
from perfkit.tracking import spool as records
from perfkit.tracking.identity import Identity, new_key, origin
from perfkit.tracking.outbox import Content
from perfkit.tracking.run_folders import latest_status_ms, note_status
from perfkit.tracking.spool import SpoolHeader, now_ms
from perfkit.tracking.store import Store
from perfkit.tracking.supervisor import RunIds, Supervisor
from perfkit.tracking.trouble import Trouble, short_error
from perfkit.tracking.values import artifact_path, as_bytes, as_texts, long_params, whole_characters

Point = tuple[int, int, Mapping[str, float]]  # milliseconds since the epoch, step, metrics
_ID_TIMEOUT_S = 120.0


class TrackedRun:
    """Logs one run. Commands without a Trainer use it as a context manager:

        with TrackedRun("layers", run_name="linear") as run:
            run.log_params({"batch_size": 32})
            run.log_metrics({"summary/step_ms": 1.5})
            run.log_artifact("results.json", text)

    Leaving the block waits until a working store holds everything. The run may be logged to again
    after `close`, and a copy that is made once it has begun logs to the same run.
    """

    keeps_artifacts = True

    def __init__(
        self,
        experiment: str,
        *,
        run_name: str | None = None,
        store: Store | None = None,
        run_id: str | None = None,
        tags: Mapping[str, object] | None = None,
        joins: bool = False,
        store_is_given: bool = True,
        artifact_location: str | None = None,
    ) -> None:
        """`joins`: log to the run that is open, if one is, and in its store unless `store_is_given`."""
        store = store or Store.chosen()
        header = SpoolHeader(
            tracking_uri=store.uri,
            experiment=whole_characters(experiment),
            run_key=run_id or new_key(),
            must_exist=run_id is not None,
            run_name=run_name and whole_characters(run_name),
            tags=as_texts({**({} if run_id else origin()), **(tags or {})}, store),
            created_ms=now_ms(),
            artifact_location=artifact_location,
        )
        self.identity = Identity(header, joins=joins, store_is_given=store_is_given)
        self._warn_once = WarnOnce()
        self._status_ms = 0
        self._detach()

    @property
    def store(self) -> Store:
        return self.identity.store

    @property
    def header(self) -> SpoolHeader:
        return self.identity.header

    def _detach(self, ids: RunIds | None = None, params: Mapping[str, str] | None = None) -> None:
        """Starts with no spool and no writer. Any earlier ones belong to the original, or to the parent."""
        self._pid = os.getpid()
        self._mutex = threading.RLock()
        self._supervisor = Supervisor(self.identity, self._warn_once, ids)
        self._outbox = self._supervisor.outbox
        if params:
            self._outbox.add([records.PARAMS, now_ms(), dict(params)])
        self._in_stage = self._sets_status = self._is_settled = False
        self._has_logged = False  # since it was last closed

    def _inherited(self) -> tuple[RunIds | None, Mapping[str, str]]:
        """Returns what a copy takes over: the ids, and the parameters of a run that has not begun."""
        return self._supervisor.ids, {} if self.identity.settled else self._outbox.params

    def __getstate__(self) -> dict[str, Any]:
        kept = ("identity", "_warn_once", "_status_ms")
        return {name: getattr(self, name) for name in kept} | {"inherited": self._inherited()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach(*vars(self).pop("inherited"))

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(status_after(error))

    def enter_stage(self, is_alone: bool) -> None:
        """A trainer begins a stage in this process, so a failure counts even before anything is logged.

        `is_alone`: it was not started as a rank. A logger that it got from another process is then a copy.
        """
        with self._logging():
            if is_alone and self.identity.maker != os.getpid():
                self.identity.renew()
            self._in_stage = True

    def continue_run(self, run_key: str, run_name: str | None) -> None:
        """Logs to an earlier run instead, unless this one may be in the store already."""
        with self._logging():
            if not self.identity.settled:
                self.identity.change(run_key=run_key, run_name=run_name)

    def add_tags(self, tags: Mapping[str, object]) -> None:
        with self._logging():
            self.identity.change(tags=self.header.tags | as_texts(tags, self.store))
            if self._is_settled:
                self._supervisor.stop_writer()  # It has read the header.
                self._outbox.update_header()

    def begin(self) -> None:
        """Shows the run as running."""
        with self._logging():
            self._settle()
            self._append(*self._status("RUNNING"), deliver=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_points([(now_ms(), step or 0, metrics)])

    def log_points(self, points: Iterable[Point]) -> None:
        with self._logging():
            lines = []
            for ms, step, values in points:
                try:
                    lines.append([records.METRICS, ms, int(step), self._numbers(values)])
                except (TypeError, ValueError, OverflowError):
                    self._warn_once(f"step={step!r:.60} is not an integer, so its metrics are not logged.")
            self._append(*lines, deliver=True)

    def log_params(self, params: Mapping[str, object]) -> None:
        """A value that is too long for MLflow is also logged whole, as an artifact."""
        with self._logging():
            self._append([records.PARAMS, now_ms(), texts := as_texts(params, self.store)])
            for path, text in long_params(texts).items():
                self.log_artifact(path, text)

    def log_tags(self, tags: Mapping[str, object]) -> None:
        with self._logging():
            self._append([records.TAGS, now_ms(), as_texts(tags, self.store)])

    def log_artifact(self, path: str, content: str | bytes) -> None:
        """Logging a path again replaces it. The run keeps the old content under `earlier/`."""
        with self._logging():
            self._add_artifact(path, as_bytes(content))

    def log_file(self, path: str, source: str | os.PathLike[str]) -> None:
        """The file is copied now, so it may be changed or deleted afterwards."""
        with self._logging():
            file = Path(source).absolute()
            self._add_artifact(path, file.read_bytes() if file.stat().st_size < MIB else file)

    def withdraw(self, path: str) -> None:
        """Drops the outdated uploads at or under `path` that still wait, so that they cannot pile up."""
        with self._logging():
            self._outbox.withdraw(path)

    @property
    def known_id(self) -> str | None:
        """The run's id, if the store has given it. Unlike `ids`, this never waits."""
        return self._supervisor.ids[0] if self._supervisor.ids else None

    def ids(self) -> RunIds:
        """Returns the run's id and its experiment's. Unlike logging, it waits for the store and can fail."""
        deadline, hurried = time.monotonic() + _ID_TIMEOUT_S, None
        with self._logging():
            self._supervisor.poll()  # A deleted run has a successor.
        supervisor = self._supervisor
        while supervisor.ids is None:
            with self._logging():
                self._append(deliver=True, insist=True)
                if supervisor.writer is None or supervisor.writer is not hurried:
                    hurried = supervisor.writer
                    supervisor.hurry()
                supervisor.poll()
            if supervisor.ids is None:
                if (trouble := supervisor.trouble) or time.monotonic() > deadline:
                    cause, remedy = trouble or Trouble("no answer")
                    raise PerfkitError(
                        f"The run has no id yet, because the MLflow store {self.store} is failing "
                        f"({cause}). {remedy or 'Ask again when it is back.'}"
                    )
                time.sleep(0.05)
        return supervisor.ids

    def close(self, status: str | None = None) -> None:
        """Returns once a working store holds everything. A failing store is given up on within 10 s."""
        with self._logging():
            outbox, in_stage, self._in_stage = self._outbox, self._in_stage, False
            if not (self._has_logged or outbox.is_holding or self._owes(status, in_stage)):
                return
            self._settle()
            # A helper process that ends says nothing of the run.
            closed = [[records.CLOSED, now_ms()]] if self._sets_status else []
            self._append(*self._status(status), *closed, insist=True)
            try:
                self._supervisor.finish()
            finally:
                if not outbox.is_holding:
                    self._has_logged = False
                    atexit.unregister(self.close)

    def _owes(self, status: str | None, in_stage: bool) -> bool:
        """Whether the store must hear of this ending, though this process has logged nothing."""
        identity = self.identity
        if status is None or not (self.header and identity.settled) or identity.is_joined:
            return False
        if status != "FINISHED":
            return in_stage
        is_owed, identity.was_begun_elsewhere = identity.was_begun_elsewhere, False
        return is_owed

    def _status(self, status: str | None) -> list[list[Any]]:
        """Returns its record, dated after the run's earlier statuses even if this clock is behind."""
        if status is None or (self.header and self.identity.is_joined):
            return []
        header, spool = self.header, self._outbox.spool
        noted_ms = latest_status_ms(header)
        self._status_ms = max(now_ms(), 1 + max(self._status_ms, header.created_ms, noted_ms))
        if spool:
            note_status(spool.folder.parent, header, self._status_ms)
        self._sets_status = True
        return [[records.STATUS, self._status_ms, status]]

    def _settle(self) -> None:
        """Fixes which run this is, before the store hears of it."""
        identity, outbox = self.identity, self._outbox
        if self._is_settled:
            return
        header, was_open = identity.header, not identity.settled
        identity.settle()
        self._is_settled = True
        if was_open and identity.is_new and (self._in_stage or identity.maker == os.getpid()):
            outbox.add([records.STATUS, header.created_ms, "RUNNING"])
            self._sets_status = True
        outbox.update_header()
        if outbox.spool:
            identity.leave_note(outbox.spool)

    def _numbers(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for key, value in metrics.items():
            try:
                numbers[str(key)] = float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                self._warn_once(f"The metric {key!r} is not one number, so it is not logged.")
        return numbers

    def _append(self, *lines: list[Any], deliver: bool = False, insist: bool = False) -> None:
        """Spools records. Only `deliver` starts a writer: until then, a checkpoint may name another run."""
        if deliver:
            self._settle()
        if not self._has_logged:
            self._has_logged = True
            atexit.register(self.close)
        self._outbox.add(*lines)
        self._supervisor.flush(deliver=deliver, insist=insist)

    def _add_artifact(self, path: str, content: Content) -> None:
        self._outbox.files.append((artifact_path(path), content))
        self._append(deliver=self._supervisor.writer is not None)

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        """Surrounds each call: one thread at a time, and an error becomes a warning."""
        if self._pid != os.getpid():  # Forked: the spool and its writer are the parent's.
            self._detach(*self._inherited())
        with self._mutex:
            try:
                yield
            except Exception as error:
                cause = short_error(error, self.store.uri)
                message = f"Something could not be logged to MLflow, and may be lost ({cause})."
                self._warn_once(message, topic=type(error).__name__)


def status_after(error: BaseException | None) -> str:
    if error is None:
        return "FINISHED"
    return "KILLED" if isinstance(error, KeyboardInterrupt | SystemExit) else "FAILED"
