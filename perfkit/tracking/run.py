"""An MLflow run as the process that logs sees it: calls append to a spool, and never wait or raise."""

from __future__ import annotations

import atexit
import contextlib
import getpass
import math
import os
import shutil
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from filelock import BaseFileLock

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.tracking import spool as records
from perfkit.tracking.redaction import redact_value
from perfkit.tracking.spool import Spool, SpoolHeader, now_ms, spool_roots
from perfkit.tracking.store import Store
from perfkit.tracking.sync import undelivered_warning
from perfkit.tracking.trouble import Trouble, brief
from perfkit.tracking.writer_process import WriterProcess

Point = tuple[int, int, Mapping[str, float]]  # milliseconds since the epoch, step, metrics
_LISTEN_EVERY_S = 1.0
_MAX_RESTARTS = 3
_ID_TIMEOUT_S = 120.0
_MAX_WAITING_LINES = 10_000
_STILL_FAILING_S = 30.0  # For so long, a store that was given up on is taken to be failing unless it answers.


class TrackedRun:
    """Logs one run. Commands without a Trainer use it as a context manager:

        with TrackedRun("layers", run_name="linear") as run:
            run.log_params({"batch_size": 32})
            run.log_metrics({"summary/step_ms": 1.5})
            run.log_artifact("results.json", text)

    Leaving the block waits until a working store holds everything. The run may be logged to again
    after `close`, and a pickled copy logs to the same run.
    """

    def __init__(
        self,
        experiment: str,
        *,
        run_name: str | None = None,
        store: Store | None = None,
        run_id: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> None:
        self.store = store or Store.chosen()
        tags = {**({} if run_id else _origin()), **(tags or {})}
        self._header = SpoolHeader(
            tracking_uri=self.store.uri,
            experiment=_whole_characters(experiment),
            run_key=run_id or os.urandom(16).hex(),
            must_exist=run_id is not None,
            run_name=run_name and _whole_characters(run_name),
            tags={_whole_characters(key): _whole_characters(self._text(it)) for key, it in tags.items()},
            created_ms=now_ms(),
        )
        self._roots = spool_roots(self.store)
        self._ids: tuple[str, str] | None = None
        self._settled = run_id is not None
        self._said: set[str] = set()
        self._maker = os.getpid()
        self._notes = [root / f"{self._header.run_key}.continued" for root in self._roots if not run_id]
        weakref.finalize(self, _remove_notes, self._notes, self._maker)
        self._detach()

    @property
    def header(self) -> SpoolHeader:
        """Only a spawned trainer sees the checkpoint that it resumes, so it leaves a note of the run."""
        for note in () if self._settled or self._maker != os.getpid() else self._notes:
            with contextlib.suppress(PerfkitError):
                continued = SpoolHeader.load(note)
                _remove_notes(self._notes, self._maker)
                self.continue_run(continued.run_key, continued.run_name)
        return self._header

    def _detach(self) -> None:
        self._pid = os.getpid()
        self._mutex = threading.RLock()
        self._waiting: deque[list[Any]] = deque(maxlen=_MAX_WAITING_LINES)  # while no spool can be made
        self._undelivered: Spool | None = None
        self._gave_up_at = -math.inf
        self._outage_told = False
        self._forget_spool()

    def _forget_spool(self) -> None:
        self._spool: Spool | None = None
        self._producer_lock: BaseFileLock | None = None
        self._writer: WriterProcess | None = None
        self._restarts = 0
        self._listened_at = 0.0

    def __getstate__(self) -> dict[str, Any]:
        kept = ("store", "_roots", "_ids", "_settled", "_said", "_maker", "_notes")
        header = self.header.model_copy(update={"tracking_uri": ""})  # The store guards its password.
        return {"_header": header} | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._header = self._header.model_copy(update={"tracking_uri": self.store.uri})
        self._detach()

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(status_after(error))

    def continue_run(self, run_key: str, run_name: str | None) -> None:
        """Logs to an earlier run instead, unless this one may be in the store already."""
        if not self._settled:
            self._header = self._header.model_copy(update={"run_key": run_key, "run_name": run_name})
            with self._guarded():
                if self._maker != os.getpid():
                    note = self._notes[self._roots.index(self._open().folder.parent)]
                    self._header.model_copy(update={"tracking_uri": str(self.store)}).save(note)
                if self._spool:
                    self._spool.write_header(self._header)

    def begin(self) -> None:
        """Shows the run as running."""
        self._append([records.STATUS, now_ms(), "RUNNING"], deliver=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_points([(now_ms(), step or 0, metrics)])

    def log_points(self, points: Iterable[Point]) -> None:
        with self._guarded():
            lines = [[records.METRICS, ms, int(step), self._numbers(values)] for ms, step, values in points]
            self._append(*lines, deliver=True)

    def log_params(self, params: Mapping[str, object]) -> None:
        with self._guarded():
            self._append([records.PARAMS, now_ms(), {str(key): self._text(it) for key, it in params.items()}])

    def log_artifact(self, path: str, content: str | bytes) -> None:
        """Logging a path again replaces it."""
        self._add_artifact(path, lambda target: target.write_bytes(as_bytes(content)))

    def log_file(self, path: str, source: str | os.PathLike[str]) -> None:
        """The file is copied now, so it may be changed or deleted afterwards."""
        self._add_artifact(path, lambda target: shutil.copyfile(source, target))

    def ids(self) -> tuple[str, str]:
        """The run's id and its experiment's. Unlike logging, this waits for the store and can fail."""
        deadline, hurried = time.monotonic() + _ID_TIMEOUT_S, None
        while self._ids is None:
            self._append(deliver=True)
            with self._guarded():
                if self._writer and self._writer is not hurried:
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
            if self._spool is None and not self._waiting:
                return
            ending = [[records.STATUS, now_ms(), status]] if status else []
            self._append(*ending, [records.CLOSED, now_ms()])
            try:
                self._finish_writer()
            finally:
                self._release()

    def _finish_writer(self) -> None:
        # `fit`, then `test`, then the exit each close the run, and a dead store may delay only the first.
        if self._is_still_failing():
            if self._writer:
                self._writer.abandon()
            self._undelivered = self._spool
            return
        self._start_writer()
        assert self._writer
        delivered, trouble = self._writer.finish(), self._writer.trouble
        self._relay(self._writer)
        self._undelivered, self._gave_up_at = None if delivered else self._spool, -math.inf
        if delivered and self._spool:
            self._release_lock()
            self._spool.remove()
        elif trouble:
            if not trouble.remedy:  # A permanent error delays nothing, so each stage may try again.
                self._gave_up_at = time.monotonic()
            self._warn_of(trouble, again=not self._outage_told)

    def _is_still_failing(self) -> bool:
        if writer := self._writer:
            writer.listen()
            self._relay(writer)
            if writer.uploading:
                return False
            if writer.trouble:
                return self._gave_up_at > -math.inf
        return time.monotonic() < self._gave_up_at + _STILL_FAILING_S

    def _release(self) -> None:
        atexit.unregister(self.close)
        self._release_lock()
        self._forget_spool()

    def _release_lock(self) -> None:
        if self._producer_lock:
            self._producer_lock.release()

    def _text(self, value: object) -> str:
        return redact_value(str(value), self.store.uri)

    def _numbers(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for key, value in metrics.items():
            try:
                numbers[str(key)] = float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                self._warn_once(f"The metric {key!r} is not one number, so it is not logged.")
        return numbers

    def _append(self, *lines: list[Any], deliver: bool = False) -> None:
        with self._guarded():
            self._waiting += lines
            spool, waiting = self._open(), list(self._waiting)
            self._waiting.clear()
            try:
                spool.append(*waiting)
            finally:
                # Parameters and artifacts start no writer: a checkpoint may yet name the run to continue.
                if deliver:
                    self._start_writer()
            if self._writer and time.monotonic() > self._listened_at + _LISTEN_EVERY_S:
                self._listen()

    def _add_artifact(self, path: str, write: Callable[[Path], object]) -> None:
        with self._guarded():
            self._open().add_artifact(artifact_path(path), write)

    def _open(self) -> Spool:
        if self._spool is not None and not self._spool.exists():
            self._leave_lost_spool(self._spool)
        if self._spool is None:
            if not self._reopen():
                try:
                    self._open_under(self._roots[0])
                except (OSError, PerfkitError):
                    self._open_under(self._roots[-1])
            atexit.register(self.close)
        assert self._spool
        return self._spool

    def _leave_lost_spool(self, spool: Spool) -> None:
        if self._writer:
            self._writer.abandon()
        self._release()
        self._ids = None
        self._warn_once(
            f"{spool.folder.parent} was moved or deleted while the run was logging. The run goes on in a "
            f"new one, to {self.store}. If it was moved, `perfkit sync` there sends what was waiting."
        )

    def _reopen(self) -> bool:
        """What an earlier stage could not deliver goes first, unless `perfkit sync` has it."""
        spool, self._undelivered = self._undelivered, None
        if spool is not None and spool.exists():
            with contextlib.suppress(OSError):
                lock = spool.lock("producer")
                lock.acquire(timeout=0)
                self._spool, self._producer_lock = spool, lock
        return self._spool is not None

    def _open_under(self, root: Path) -> None:
        spool = Spool.create(root)
        lock = spool.lock("producer")
        try:
            lock.acquire()
            spool.write_header(self.header)
        except BaseException:
            spool.remove()
            raise
        self._spool, self._producer_lock = spool, lock

    def _start_writer(self) -> None:
        if self._writer is None:
            self._header, self._settled = self.header, True
            self._writer = WriterProcess(self._open(), self.store, live=True)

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
        assert self._spool
        topic = trouble.remedy or "outage"
        if again and not trouble.remedy:
            self._said.discard(topic)
        if topic not in self._said:
            self._outage_told |= not trouble.remedy
            self._warn_once(undelivered_warning(self._spool, self.store, trouble), topic)

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(message, PerfkitWarning, stacklevel=2)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._pid != os.getpid():  # Forked: the spool and its writer are the parent's.
            self._detach()
        with self._mutex:
            try:
                yield
            except Exception as error:
                cause = brief(error, self.store.uri)
                message = f"Something could not be logged to MLflow, and may be lost ({cause})."
                self._warn_once(message, topic=type(error).__name__)


def _remove_notes(notes: list[Path], maker: int) -> None:
    for note in notes if maker == os.getpid() else ():
        with contextlib.suppress(OSError):
            note.unlink()


def status_after(error: BaseException | None) -> str:
    if error is None:
        return "FINISHED"
    return "KILLED" if isinstance(error, KeyboardInterrupt | SystemExit) else "FAILED"


def artifact_path(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or not parsed.parts or ".." in parsed.parts:
        raise PerfkitError(f"{path!r} is no path inside a run. Give one such as 'plans/checkpoint.json'.")
    return str(parsed)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _whole_characters(value: object) -> str:
    """A file name that is not UTF-8 reaches Python in halves of characters, which JSON cannot hold."""
    return str(value).encode(errors="replace").decode()


def _origin() -> dict[str, str]:
    """The tags that MLflow would add if this process made the run itself."""
    tags = {"mlflow.source.name": sys.argv[0] if sys.argv else "", "mlflow.source.type": "LOCAL"}
    with contextlib.suppress(OSError, KeyError, ImportError):
        tags["mlflow.user"] = getpass.getuser()
    return tags
