"""Who is using a spool. Apart from `spool.py`, so that a writer can claim one before it loads anything."""

from __future__ import annotations

from pathlib import Path

from filelock import BaseFileLock, FileLock


def spool_lock(folder: Path, holder: str) -> BaseFileLock:
    """Held for as long as the "producer", or the "writer", is alive."""
    return FileLock(folder / f"{holder}.lock", thread_local=False)
