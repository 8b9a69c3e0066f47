"""An MLflow run as the process that logs sees it: calls append to a spool, and never wait or raise."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.formats.sizes import MIB
from perfkit.tracking import spool as records
from perfkit.tracking.identity import Identity, new_key, origin
from perfkit.tracking.outbox import Content, Outbox
from perfkit.tracking.spool import SpoolHeader, now_ms
from perfkit.tracking.store import Store
from perfkit.tracking.sync import undelivered_warning
from perfkit.tracking.trouble import Trouble, short_error
from perfkit.tracking.values import artifact_path, as_texts, long_params, whole_characters
from perfkit.tracking.values import as_bytes as as_bytes
from perfkit.tracking.writer_process import WriterProcess

Point = tuple[int, int, Mapping[str, float]]  # milliseconds since the epoch, step, metrics
_LISTEN_EVERY_S = 1.0
_MAX_RESTARTS = 3
_ID_TIMEOUT_S = 120.0
_MOST_IN_MEMORY_BYTES = 256 * MIB
_HOLD_S, _HOLD_AFTER_FAILURE_S = 30.0, 300.0  # between deliveries from memory, for which training waits
_STILL_FAILING_S = 30.0  # For so long, a store that was given up on is taken to be failing unless it answers.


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
        )
        self.identity = Identity(header, joins=joins, store_is_given=store_is_given)
        self._ids: tuple[str, str] | None = None
        self._said: set[str] = set()
        self._status_ms = 0
        self._detach()

    @property
    def store(self) -> Store:
        return self.identity.store

    @property
    def header(self) -> SpoolHeader:
        return self.identity.header

    def _detach(self, params: Mapping[str, str] | None = None) -> None:
        """Leaves the spool and its writer to the process or the original that has them."""
        self._pid = os.getpid()
        self._mutex = threading.RLock()
        self._outbox = Outbox(self.identity.roots, self._spools_header, self._warn_once, self._stop_writer)
        if params:
            self._outbox.add([records.PARAMS, now_ms(), dict(params)])
        self._gave_up_at = -math.inf
        self._outage_told = self._in_stage = self._tells_the_end = self._is_settled = False
        self._has_logged = False  # since it was last closed
        self._hold_until: float | None = None
        self._forget_writer()

    def _spools_header(self) -> SpoolHeader:
        return self.identity.given

    def _forget_writer(self) -> None:
        self._writer: WriterProcess | None = None
        self._restarts = 0
        self._listened_at = 0.0

    def __getstate__(self) -> dict[str, Any]:
        kept = ("identity", "_ids", "_said", "_status_ms")
        early = {} if self.identity.settled else self._outbox.params
        return {name: getattr(self, name) for name in kept} | {"early_params": early}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach(vars(self).pop("early_params"))

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(status_after(error))

    def enter_stage(self, is_alone: bool) -> None:
        """A trainer begins a stage in this process, so a failure counts even before anything is logged.

        `is_alone`: it was not started as a rank. A logger that it got from another process is then a copy.
        """
        with self._guarded():
            if is_alone and self.identity.maker != os.getpid():
                self.identity.renew()
            self._in_stage = True

    def continue_run(self, run_key: str, run_name: str | None) -> None:
        """Logs to an earlier run instead, unless this one may be in the store already."""
        with self._guarded():
            if not self.identity.settled:
                self.identity.change(run_key=run_key, run_name=run_name)

    def add_tags(self, tags: Mapping[str, object]) -> None:
        with self._guarded():
            self.identity.change(tags=self.header.tags | as_texts(tags, self.store))
            if self._is_settled:
                self._stop_writer()  # It has read the header.
                self._outbox.update_header()

    def begin(self) -> None:
        """Shows the run as running."""
        with self._guarded():
            self._settle()
            self._append(*self._status("RUNNING"), deliver=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_points([(now_ms(), step or 0, metrics)])

    def log_points(self, points: Iterable[Point]) -> None:
        with self._guarded():
            lines = []
            for ms, step, values in points:
                try:
                    lines.append([records.METRICS, ms, int(step), self._numbers(values)])
                except (TypeError, ValueError, OverflowError):
                    self._warn_once(f"step={step!r:.60} is no whole number, so its metrics are not logged.")
            self._append(*lines, deliver=True)

    def log_params(self, params: Mapping[str, object]) -> None:
        """A value that is too long for MLflow is also logged whole, as an artifact."""
        with self._guarded():
            self._append([records.PARAMS, now_ms(), texts := as_texts(params, self.store)])
            for path, text in long_params(texts).items():
                self.log_artifact(path, text)

    def log_artifact(self, path: str, content: str | bytes) -> None:
        """Logging a path again replaces it. The run keeps the old content under `earlier/`."""
        with self._guarded():
            self._add_artifact(path, as_bytes(content))

    def log_file(self, path: str, source: str | os.PathLike[str]) -> None:
        """The file is copied now, so it may be changed or deleted afterwards."""
        with self._guarded():
            file = Path(source).absolute()
            self._add_artifact(path, file.read_bytes() if file.stat().st_size < MIB else file)

    def ids(self) -> tuple[str, str]:
        """The run's id and its experiment's. Unlike logging, this waits for the store and can fail."""
        deadline, hurried = time.monotonic() + _ID_TIMEOUT_S, None
        with self._guarded():
            self._listen()  # A deleted run has a successor.
        while self._ids is None:
            with self._guarded():
                self._append(deliver=True, insist=True)
                if self._writer is None:
                    self._send_from_memory()
                elif self._writer is not hurried:
                    (hurried := self._writer).hurry()
                self._listen()
            if self._ids is None:
                trouble = self._writer.trouble if self._writer else Trouble("nothing can be spooled")
                if trouble or time.monotonic() > deadline:
                    cause, remedy = trouble or Trouble("no answer")
                    raise PerfkitError(
                        f"The run has no id yet, because the MLflow store {self.store} is failing "
                        f"({cause}). {remedy or 'Ask again when it is back.'}"
                    )
                time.sleep(0.05)
        return self._ids

    def close(self, status: str | None = None) -> None:
        """Returns once a working store holds everything. A failing store is given up on within 10 s."""
        with self._guarded():
            outbox, in_stage, self._in_stage = self._outbox, self._in_stage, False
            if not (self._has_logged or outbox.is_holding or self._owes(status, in_stage)):
                return
            self._settle()
            # A helper process that ends says nothing of the run.
            closed = [[records.CLOSED, now_ms()]] if self._tells_the_end else []
            self._append(*self._status(status), *closed, insist=True)
            delivered = False
            try:
                if outbox.is_holding:
                    self._send_from_memory()
                delivered = outbox.spool is not None and self._finish_writer()
            finally:
                if not outbox.is_holding:
                    self._has_logged = False
                    atexit.unregister(self.close)
                outbox.release(delivered)
                self._forget_writer()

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
        """Its record. Their times only grow, also if the clock is set back."""
        if status is None or (self.header and self.identity.is_joined):
            return []
        self._status_ms = max(now_ms(), self._status_ms + 1, self.header.created_ms + 1)
        self._tells_the_end = True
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
            self._tells_the_end = True
        outbox.update_header()
        if outbox.spool:
            identity.leave_note(outbox.spool)

    def _finish_writer(self) -> bool:
        """Says whether the store has the whole spool."""
        # `fit`, then `test`, then the exit each close the run, and a dead store may delay only the first.
        if self._is_still_failing():
            if self._writer:
                self._writer.abandon()
            return False
        self._start_writer()
        assert self._writer
        delivered, trouble = self._writer.finish(), self._writer.trouble
        self._relay(self._writer)
        self._gave_up_at = -math.inf
        if trouble and not delivered:
            if not trouble.remedy:  # A permanent error delays nothing, so each stage may try again.
                self._gave_up_at = time.monotonic()
            self._warn_of(trouble, again=not self._outage_told)
        return delivered

    def _is_still_failing(self) -> bool:
        if writer := self._writer:
            writer.listen()
            self._relay(writer)
            if writer.uploading:
                return False
            if writer.trouble:
                return self._gave_up_at > -math.inf
        return time.monotonic() < self._gave_up_at + _STILL_FAILING_S

    def _numbers(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for key, value in metrics.items():
            try:
                numbers[str(key)] = float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                self._warn_once(f"The metric {key!r} is not one number, so it is not logged.")
        return numbers

    def _append(self, *lines: list[Any], deliver: bool = False, insist: bool = False) -> None:
        """Parameters and artifacts start no writer: a checkpoint may yet name the run to continue."""
        outbox, now = self._outbox, time.monotonic()
        if deliver:
            self._settle()
        if not self._has_logged:
            self._has_logged = True
            atexit.register(self.close)
        outbox.add(*lines)
        outbox.flush(insist)
        if deliver and outbox.spool:
            self._start_writer()
        self._hold_until = (self._hold_until or now + _HOLD_S) if outbox.is_holding else None
        if deliver and self._hold_until and now > self._hold_until:
            self._send_from_memory()
        if self._writer and now > self._listened_at + _LISTEN_EVERY_S:
            self._listen()

    def _add_artifact(self, path: str, content: Content) -> None:
        self._outbox.files.append((artifact_path(path), content))
        self._append(deliver=self._writer is not None)

    def _start_writer(self) -> None:
        if self._writer is None:
            assert self._outbox.spool
            self._writer = WriterProcess(self._outbox.spool, self.store, live=True)

    def _stop_writer(self) -> None:
        if self._writer:
            self._writer.abandon()
        self._ids = None
        self._forget_writer()

    def _send_from_memory(self) -> None:
        from perfkit.tracking.from_memory import send_from_memory

        def hear(kind: str, value: Any) -> None:
            if kind == "run":
                self._ids = value[0], value[1]
            elif kind == "notice":
                self._warn_once(value)

        outbox = self._outbox
        self._stop_writer()
        try:
            send_from_memory(outbox, self.header, hear)
            self._hold_until = None
        except Exception as error:
            self._hold_until = time.monotonic() + _HOLD_AFTER_FAILURE_S
            self._warn_once(
                f"The MLflow store {self.store} is failing ({short_error(error, self.store.uri)}), and no "
                "disk has room. What is logged waits in memory until this process ends. Make room before "
                "then.",
                "nowhere",
            )
            if len(outbox.lines) > _MOST_IN_MEMORY_BYTES:
                del outbox.lines[: outbox.lines.index(b"\n", len(outbox.lines) // 2) + 1]
                self._warn_once("Too much waited in memory for MLflow, so the older half was dropped.")

    def _listen(self) -> None:
        self._listened_at = time.monotonic()
        if (writer := self._writer) is None:
            return
        running = writer.listen()
        if not running and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self._writer = None
            writer.finish()
            self._start_writer()
            return
        if not running:
            writer.trouble = writer.trouble or Trouble("its writer keeps ending")
        self._relay(writer)
        self._outbox.check(store_works=not writer.trouble)
        if writer.trouble:
            self._warn_of(writer.trouble)

    def _relay(self, writer: WriterProcess) -> None:
        if writer.run_id and writer.experiment_id:
            self._ids = writer.run_id, writer.experiment_id
        if writer.run_id and not writer.trouble:  # So that a later outage is told of, and waited for.
            self._outage_told, self._gave_up_at = False, -math.inf
        while writer.notices:
            self._warn_once(writer.notices.pop(0))

    def _warn_of(self, trouble: Trouble, again: bool = False) -> None:
        """Each permanent error is told once. So are outages, unless `again`."""
        assert self._outbox.spool
        topic = trouble.remedy or "outage"
        if again and not trouble.remedy:
            self._said.discard(topic)
        if topic not in self._said:
            self._outage_told |= not trouble.remedy
            self._warn_once(undelivered_warning(self._outbox.spool, self.store, trouble), topic)

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(message, PerfkitWarning, stacklevel=2)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._pid != os.getpid():  # Forked: the spool and its writer are the parent's.
            self._detach(None if self.identity.settled else self._outbox.params)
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
