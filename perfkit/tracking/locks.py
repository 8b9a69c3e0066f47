"""The locks on a spool. They are apart from `spool.py`, so that a writer can take one before slow imports."""

from __future__ import annotations

from pathlib import Path

from filelock import BaseFileLock, FileLock


def spool_lock(folder: Path, holder: str) -> BaseFileLock:
    """Returns the lock that the "producer", or the "writer", holds for as long as it is alive."""
    return FileLock(folder / f"{holder}.lock", thread_local=False)
