"""Keeps what is logged in a spool that works: one that is full, unwritable or damaged is replaced."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from perfkit.errors import PerfkitError
from perfkit.formats.sizes import MIB
from perfkit.tracking import spool as records
from perfkit.tracking.spool import Spool, SpoolHeader, encode_record, now_ms
from perfkit.tracking.trouble import short_error

Content = bytes | Path
_RETRY_S = 5.0
_MOST_UNSENT_BYTES = 8 * MIB  # of the records that are kept in memory too, in case the spool is cut short


class Outbox:
    """Writes a process's records and files to a spool, and moves them to another if that one fails."""

    def __init__(
        self,
        roots: Sequence[Path],
        header: Callable[[], SpoolHeader],
        warn: Callable[[str, str], None],
        stop_writer: Callable[[], None],
    ) -> None:
        """`warn` takes a message and its topic. `stop_writer` is called before a spool is replaced."""
        self._roots, self._header, self._warn, self._stop_writer = roots, header, warn, stop_writer
        self.spool: Spool | None = None
        self._lock: BaseFileLock | None = None
        self._undelivered: Spool | None = None
        self.params: dict[str, str] = {}
        self._statuses: list[bytes] = []
        # What no spool has taken yet.
        self.lines = bytearray()
        self.files: deque[tuple[str, Content]] = deque()
        # What the spool has and the store has not, with the offset of each piece.
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._end, self._retry_at = 0, 0.0
        self._home: int | None = None
        self._has_old_header = False

    @property
    def is_holding(self) -> bool:
        """Whether something is only in memory."""
        return bool(self.lines or self.files)

    def add(self, *added: list[Any]) -> None:
        for record in added:
            self.lines += (line := encode_record(record))
            if record[0] == records.PARAMS:
                self.params |= record[2]
            elif record[0] == records.STATUS:
                self._statuses.append(line)

    def flush(self, insist: bool = False) -> None:
        """Writes what is held. After a failure other places are tried only now and then, unless `insist`."""
        if self.spool is None:
            self._reopen()
        roots, fault = self._roots, None
        if self.spool and self._is_whole(self.spool):
            try:
                self._write(self.spool)
                return
            except OSError as error:
                roots, fault = [root for root in roots if root != self.spool.folder.parent], error
        if insist or time.monotonic() >= self._retry_at:
            self._replace(roots, fault)

    def drop_older_points(self) -> None:
        """Frees half of the memory that records take. Parameters and statuses stay."""
        end = self.lines.index(b"\n", len(self.lines) // 2) + 1
        older = self.lines[:end].splitlines(keepends=True)
        self.lines[:end] = b"".join(line for line in older if not records.holds_metrics(line))

    def withdraw(self, path: str) -> None:
        """Drops the files at or under an artifact path that still wait, in memory or in the spool."""
        for file in [file for file in self.files if f"{file[0]}/".startswith(f"{path}/")]:
            self.files.remove(file)
        if self.spool:
            self.spool.withdraw(path)

    def update_header(self) -> None:
        """Writes the header again. Where that fails, the spool counts as damaged, and is replaced."""
        if self.spool:
            try:
                self.spool.write_header(self._header())
            except (OSError, PerfkitError):
                self._has_old_header = True
        self.flush()

    def check(self, store_works: bool) -> None:
        """Forgets the records that the store has. While it fails, they are on disk only."""
        if self.spool and self._is_whole(self.spool):
            delivered = self.spool.delivered() if store_works else self._end
            while self._unsent and self._unsent[0][0] + len(self._unsent[0][1]) <= delivered:
                self._unsent.popleft()
            with contextlib.suppress(OSError, PerfkitError):
                if not self.spool.has_header():
                    self.spool.write_header(self._header())

    def release(self, delivered: bool) -> None:
        """Lets go of the spool. What was not delivered goes first in the next stage, or by `perfkit sync`."""
        if self._lock:
            self._lock.release()
        if self.spool and delivered:
            self.spool.remove()
        self._undelivered = None if delivered else self.spool or self._undelivered
        self.spool, self._lock, self._statuses, self._retry_at = None, None, [], 0.0
        self._unsent.clear()

    def undelivered_lines(self) -> Iterator[bytes]:
        """Yields all records that the store may lack, except for those in `lines`."""
        if (old := self.spool) is None:
            return
        if self.params:
            yield encode_record([records.PARAMS, now_ms(), self.params])
        yield from (line for line in self._statuses if line not in self.lines)
        if self._has_moved_away():
            return
        offset, end = old.delivered(), self._unsent[0][0] if self._unsent else self._end
        with contextlib.suppress(OSError):
            while offset < end and (lines := old.read(offset)[0]):
                for line in lines:
                    if offset < end:
                        yield line
                    offset += len(line)
        yield from (piece for _, piece in self._unsent)

    def _is_whole(self, spool: Spool) -> bool:
        size = spool.size()
        if size < self._end or self._has_old_header or not os.access(spool.folder, os.W_OK):
            return False
        if size == self._end or not self._unsent:
            return True
        start, piece = self._unsent[-1]  # The writer's system metrics may have filled a gap.
        with contextlib.suppress(OSError):
            return piece.startswith(b"".join(spool.read(start)[0][:1])) or not piece
        return False

    def _has_moved_away(self) -> bool:
        """Whether the folder that holds the spools is gone, and with it the embedded store."""
        assert self.spool
        is_embedded = self.spool.is_beside_database(self._header())
        return is_embedded and _identity(self.spool.folder.parent.parent) != self._home

    def _write(self, spool: Spool) -> None:
        if self.lines:
            piece = bytes(self.lines)
            self._end = spool.append_lines(piece)
            self.lines.clear()
            self._unsent.append((self._end - len(piece), piece))
            while len(self._unsent) > 1 and self._end - self._unsent[0][0] > _MOST_UNSENT_BYTES:
                self._unsent.popleft()
        while self.files:
            self._put(spool, *self.files[0])
            self.files.popleft()

    def _put(self, spool: Spool, path: str, content: Content) -> None:
        if isinstance(content, bytes):
            spool.add_artifact(path, lambda target: target.write_bytes(content))
        elif content.is_file():
            spool.add_artifact(path, lambda target: _copy_or_link(content, target))
        else:
            self._warn(f"{content} was deleted before there was room to log it.", path)

    def _reopen(self) -> None:
        spool, self._undelivered = self._undelivered, None
        if spool is not None and spool.exists():
            with contextlib.suppress(OSError):  # `perfkit sync` has it.
                lock = spool.lock("producer")
                lock.acquire(timeout=0)
                self._take(spool, lock)

    def _take(self, spool: Spool, lock: BaseFileLock) -> None:
        self.spool, self._lock, self._end, self._has_old_header = spool, lock, spool.size(), False
        self._home = _identity(spool.folder.parent.parent)

    def _replace(self, roots: Sequence[Path], fault: Exception | None) -> None:
        old, first_fault = self.spool, fault
        for root in roots:
            try:
                spool, lock = self._copy_under(root)
                break
            except (OSError, PerfkitError) as error:
                first_fault = first_fault or error
        else:
            self._retry_at = time.monotonic() + _RETRY_S
            cause = short_error(first_fault, self._header().tracking_uri) if first_fault else "no folder"
            message = f"No disk has room for the MLflow spool ({cause}), so training sends from memory."
            self._warn(message, "no room")
            return
        piece, statuses = b"".join(piece for _, piece in self._unsent) + self.lines, self._statuses
        moved_away = old is not None and self._has_moved_away()
        if old:
            self._stop_writer()
            self.release(delivered=True)
        self._take(spool, lock)
        self._statuses = statuses
        piece = bytes(self.lines) if moved_away else piece
        self._unsent.append((self._end - len(piece), piece))
        self.lines.clear()
        self.files.clear()
        if old and moved_away:
            self._warn(
                f"{old.folder.parent} was moved or deleted while the run was logging. The run goes on in a "
                "new one. If it was moved, `perfkit sync` there sends what was waiting.",
                "moved",
            )
        elif old:
            cause = short_error(fault) if fault else "it was cut short, deleted or made read-only"
            self._warn(f"The spool {old.folder} failed ({cause}). Logging goes on in {root}.", "replaced")

    def _copy_under(self, root: Path) -> tuple[Spool, BaseFileLock]:
        """Returns a new spool under `root` with all that the store may lack, and its lock."""
        spool = Spool.create(root)
        lock = spool.lock("producer")
        try:
            lock.acquire()
            spool.write_header(self._header())
            for piece in self.undelivered_lines():
                spool.append_lines(piece)
            spool.append_lines(bytes(self.lines))
            for folder in self.spool.artifacts() if self.spool else ():
                for file in filter(Path.is_file, folder.rglob("*")):
                    with contextlib.suppress(FileNotFoundError):  # The writer has just sent it.
                        self._put(spool, file.relative_to(folder).as_posix(), file)
            for path, content in self.files:
                self._put(spool, path, content)
        except BaseException:
            lock.release()
            spool.remove()
            raise
        return spool, lock


def _identity(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino
    except OSError:
        return None


def _copy_or_link(source: Path, target: Path) -> None:
    """Copies a file if that leaves room for the next checkpoint. Otherwise it makes a hard link."""
    try:
        free = shutil.disk_usage(target.parent)
        if free.total and free.free < 2 * source.stat().st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        shutil.copyfile(source, target)
    except OSError as error:
        target.unlink(missing_ok=True)
        try:
            os.link(source, target)
        except OSError:
            raise error from None
