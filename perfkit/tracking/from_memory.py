"""Sends from memory what no disk had room for. The process that logs does so, as a writer needs a spool."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.rest_utils import augmented_raise_for_status, http_request

from perfkit.errors import PerfkitError
from perfkit.tracking.delivery import Delivery
from perfkit.tracking.outbox import Content, Outbox
from perfkit.tracking.spool import Spool, SpoolHeader
from perfkit.tracking.store import FAIL_FAST, Store, default_settings

_LINES_AT_ONCE = 500


class _MemorySpool(Spool):
    """An outbox's records, and the artifacts of its spool if it has one. An offset counts lines."""

    def __init__(self, outbox: Outbox, header: SpoolHeader) -> None:
        super().__init__(outbox.spool.folder if outbox.spool else Path(os.devnull, "root", "memory"))
        self._header = header
        self._lines = b"".join([*outbox.undelivered_lines(), outbox.lines]).splitlines(keepends=True)

    def read_header(self) -> SpoolHeader:
        return self._header

    def size(self) -> int:
        return len(self._lines)

    def read(self, offset: int) -> tuple[list[bytes], int]:
        lines = self._lines[offset : offset + _LINES_AT_ONCE]
        return lines, offset + len(lines)

    def delivered(self) -> int:
        return 0

    def mark_delivered(self, offset: int) -> None:
        """Does nothing: there is nowhere to note it, and sending again is harmless."""


def send_from_memory(outbox: Outbox, header: SpoolHeader, report: Callable[[str, Any], None]) -> None:
    """Empties the outbox, or raises. Its spool must have no writer."""
    store = Store(header.tracking_uri)
    with default_settings(FAIL_FAST), store.in_use():
        delivery = Delivery(_MemorySpool(outbox, header), store, report, live=True)
        while delivery.send_some():
            pass
        outbox.lines.clear()
        if outbox.spool and not delivery.refusal:
            outbox.release(delivered=True)
        _upload_each(delivery, outbox.files)


def _upload_each(delivery: Delivery, files: deque[tuple[str, Content]]) -> None:
    """Removes each file that it uploads. One that needs a disk does not hold back the others."""
    failure = None
    for file in list(files):
        try:
            if not delivery.carry_out(*file):
                _upload(delivery.artifact_uri, *file)
        except (PerfkitError, OSError) as error:
            failure = error
            continue
        sent = files.index(file)
        for index in range(sent, -1, -1):  # An earlier version must not replace this one later.
            if files[index][0] == file[0]:
                del files[index]
    if failure:
        raise failure


def _upload(artifact_uri: str, path: str, content: Content) -> None:
    files, target = get_artifact_repository(artifact_uri), PurePosixPath(path)
    if isinstance(content, Path) and content.name == target.name:
        files.log_artifact(str(content), str(target.parent) if target.parent.parts else None)
        return
    data = content.read_bytes() if isinstance(content, Path) else content
    if hasattr(files, "artifact_dir"):
        (file := Path(files.artifact_dir, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    elif hasattr(files, "_host_creds"):  # MLflow's own call takes only a file.
        augmented_raise_for_status(http_request(files._host_creds, f"/{path}", "PUT", data=data))
    else:
        raise PerfkitError(f"{path} can be uploaded only from a file")
