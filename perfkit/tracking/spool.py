"""The spool: what one process logged to one run, on disk until the store has it.

    <spool>/header.json      which run, in which store
            records.jsonl    only ever appended to; a line is [kind, milliseconds, ...]
            delivered        how many bytes of the records the store has
            artifacts/<n>/   files, uploaded in order and then removed, and manifests

A record that is sent twice keeps its timestamp, and MLflow stores such a point once. So noting
`delivered` after each delivery is enough for every point to arrive exactly once.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import BaseFileLock
from pydantic import Field

from perfkit.formats.files import Document, write_atomically
from perfkit.tracking.locks import spool_lock
from perfkit.tracking.redaction import without_secrets
from perfkit.tracking.store import Store

# The kinds of record, and what follows the time in each.
METRICS = "metrics"  # step, {key: value}
SYSTEM = "system"  # {key: value}
PARAMS = "params"  # {key: text}
TAGS = "tags"  # {key: text}
STATUS = "status"  # an MLflow run status
CLOSED = "closed"  # nothing: the process that logged ended in good order

ROOT_NAME = ".perfkit-spool"
_RECORD_START = re.compile(rb'\["(?:metrics|system|params|tags|status|closed)", -?\d')
_SHARED_MEMORY = "/dev/shm"
_READ_BYTES = 64 * 1024
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
# Windows seeks and then writes, so the writer's system metrics could overwrite training's records.
_APPENDS_ARE_ATOMIC = sys.platform != "win32"


class SpoolHeader(Document):
    """A spool's `header.json`: which run its records belong to, and in which store."""

    format: str = "perfkit.spool"
    version: int = 1
    tracking_uri: str = Field(repr=False)
    # Set where the spool lies beside an embedded database, so that the two can move together.
    database_name: str | None = None
    experiment: str
    # Finds the run again: the value of its tag `perfkit.run_key`, or its id.
    run_key: str
    must_exist: bool = False
    run_name: str | None = None
    tags: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    created_ms: int
    artifact_location: str | None = Field(None, repr=False)  # for the experiment, if it must be created


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def encode_record(record: list[Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def holds_metrics(line: bytes | bytearray) -> bool:
    """Whether a line is a record of metrics, which is told without parsing it."""
    return line.startswith(b'["metrics"')


def parse_record(line: bytes) -> Any:
    """Returns the last record on a line. A write that a full disk cut short may have left part of another."""
    try:
        return json.loads(line)
    except ValueError:
        return json.loads(line[max((found.start() for found in _RECORD_START.finditer(line)), default=0) :])


def spool_roots(store: Store) -> list[Path]:
    """Returns where a store's spools go, in order: its own folder, the user's cache, temporary folders."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    own = [store.folder / ROOT_NAME] if store.has_room_in_folder else []
    return [*own, Path(cache, "perfkit", "spool"), *_temporary_roots()]


def _temporary_roots() -> list[Path]:
    """Returns the roots in shared temporary folders, except any that another user owns."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    places = [_SHARED_MEMORY] if os.path.isdir(_SHARED_MEMORY) else []
    with contextlib.suppress(OSError):
        places.insert(0, tempfile.gettempdir())
    homes = [Path(place, f"perfkit-{user}") for place in places]
    return [home / "spool" for home in homes if not os.path.lexists(home) or home.lstat().st_uid == user]


class Spool:
    """A folder that holds what one process logged to one run, until the store has it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records = folder / "records.jsonl"
        self._artifact_count = 0

    @classmethod
    def create(cls, root: Path) -> Spool:
        if root in _temporary_roots():
            root.parent.mkdir(mode=0o700, exist_ok=True)
        root.mkdir(parents=True, exist_ok=True)
        spool = cls(root / f"{now_ms()}-{os.urandom(4).hex()}")
        spool.folder.mkdir(mode=0o700)  # The header may hold a password.
        spool._records.touch()
        return spool

    @classmethod
    def all_under(cls, root: Path) -> list[Spool]:
        return [cls(header.parent) for header in sorted(root.glob("*/header.json"))]

    def exists(self) -> bool:
        return os.path.exists(self._records)

    def size(self) -> int:
        """Returns the size of the records in bytes, or -1 if they are gone."""
        try:
            return os.stat(self._records).st_size
        except OSError:
            return -1

    def is_sent(self) -> bool:
        return self.delivered() == self.size() and not self.artifacts()

    def has_header(self) -> bool:
        header = self.folder / "header.json"
        return header.exists() and header.stat().st_size > 0

    def is_beside_database(self, header: SpoolHeader) -> bool:
        database = Store(header.tracking_uri).database
        return database is not None and database.parent / ROOT_NAME == self.folder.parent

    def lock(self, holder: str) -> BaseFileLock:
        return spool_lock(self.folder, holder)

    def write_header(self, header: SpoolHeader) -> None:
        database = Store(header.tracking_uri).database
        if database and self.is_beside_database(header):
            header = header.model_copy(update={"database_name": database.name})
        if self.folder.stat().st_mode & 0o077:  # Windows, or a mounted bucket or share.
            header = header.model_copy(update={"tracking_uri": without_secrets(header.tracking_uri)})
        header.save(self.folder / "header.json")

    def read_header(self) -> SpoolHeader:
        return SpoolHeader.load(self.folder / "header.json")

    def store(self) -> Store:
        header = self.read_header()
        store = Store(header.tracking_uri)
        if header.database_name and store.folder != self.folder.parent.parent:
            return Store.at(f"sqlite:///{self.folder.parent.parent / header.database_name}")
        return store

    def append(self, *records: list[Any]) -> None:
        self.append_lines(b"".join(map(encode_record, records)))

    def append_lines(self, lines: bytes) -> int:
        """Appends encoded records, and returns the offset after them."""
        with contextlib.nullcontext() if _APPENDS_ARE_ATOMIC else self.lock("append"):
            file = os.open(self._records, _APPEND)
            try:
                while lines:
                    lines = lines[os.write(file, lines) :]
                return os.lseek(file, 0, os.SEEK_CUR)
            finally:
                os.close(file)

    def read(self, offset: int) -> tuple[list[bytes], int]:
        """Returns some whole lines from `offset` on, and the offset after them."""
        with self._records.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file.readlines(_READ_BYTES) if line.endswith(b"\n")]
        return lines, offset + sum(map(len, lines))

    def delivered(self) -> int:
        try:
            return int((self.folder / "delivered").read_text())
        except (OSError, ValueError):
            return 0  # Sending again is harmless.

    def mark_delivered(self, offset: int) -> None:
        write_atomically(self.folder / "delivered", str(offset).encode())

    def add_artifact(self, path: str, write: Callable[[Path], object]) -> None:
        self._artifact_count += 1
        partial = self.folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            (partial / path).parent.mkdir(parents=True)
            write(partial / path)
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        (self.folder / "artifacts").mkdir(exist_ok=True)
        partial.rename(self.folder / "artifacts" / f"{self._artifact_count:09d}")

    def artifacts(self) -> list[Path]:
        return sorted(self.folder.glob("artifacts/*"))

    def withdraw(self, path: str) -> None:
        """Drops what waits at or under an artifact path, except the first in line, which is on its way."""
        for folder in self.artifacts()[1:]:
            if (folder / path).exists():
                with contextlib.suppress(OSError):  # Renamed first, so that the writer sees all or nothing.
                    shutil.rmtree(folder.rename(self.folder / f"withdrawn-{folder.name}"))

    def remove(self) -> None:
        """Deletes the spool. On Windows, held locks stay until their last holder calls this again."""
        with contextlib.suppress(OSError):
            (self.folder / "header.json").unlink()  # First, so that what a kill leaves is no spool.
        shutil.rmtree(self.folder, ignore_errors=True)
