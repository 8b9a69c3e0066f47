"""A run's one checkpoint folder. It is named by the run's key, which is known before its id is."""

from __future__ import annotations

import contextlib
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from perfkit.errors import PerfkitError
from perfkit.formats.files import Document, write_atomically
from perfkit.tracking.keys import KEY_TAG
from perfkit.tracking.spool import SpoolHeader, spool_roots
from perfkit.tracking.store import Store, default_settings, find_run

CHECKPOINTS = "checkpoints"
_INDEX = ".perfkit-runs"  # Beside the spools. The file <run id> holds its key, and <key>.status a time.


class RunNote(Document):
    """`run.json`, which says to which run a folder of checkpoints belongs."""

    format: str = "perfkit.run_note"
    version: int = 1
    experiment: str
    run_name: str | None
    run_id: str | None  # None until the store has the run
    run_key: str


def note_run(folder: Path, header: SpoolHeader, run_id: str | None) -> None:
    file = folder / "run.json"
    if run_id or not file.exists():
        with contextlib.suppress(PerfkitError):
            names = header.model_dump(include={"experiment", "run_name"})
            RunNote(**names, run_id=run_id, run_key=folder.name).save(file)


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.\- ]|^\.", "_", text)[:250]


def note_key(spool_root: Path, run_id: str, key: str) -> None:
    """Notes a run's key under its id, so that its folder is found even while the store is down."""
    with contextlib.suppress(PerfkitError):
        write_atomically(spool_root.with_name(_INDEX) / folder_name(run_id), key.encode())


def note_status(spool_root: Path, header: SpoolHeader, ms: int) -> None:
    """Notes the time of a run's status, so that a later fit can date its own after it."""
    with contextlib.suppress(PerfkitError):
        write_atomically(spool_root.with_name(_INDEX) / _status_note(header), str(ms).encode())


def latest_status_ms(header: SpoolHeader) -> int:
    """Returns the time of the run's latest status that a fit has noted in these folders, or 0."""
    times, name = [0], _status_note(header)
    for root in spool_roots(Store(header.tracking_uri)):
        with contextlib.suppress(OSError, ValueError):
            times.append(int((root.with_name(_INDEX) / name).read_text()))
    return max(times)


def _status_note(header: SpoolHeader) -> str:
    key = _noted_key(Store(header.tracking_uri), header.run_key) or header.run_key
    return f"{folder_name(key)[:200]}.status"


def find_folder(header: SpoolHeader, save_dir: Path | None, name: str) -> tuple[str, str]:
    """Returns the name and the version under which an earlier run has its checkpoints in `save_dir`."""
    store, given = Store(header.tracking_uri), header.run_key
    folders = list(save_dir.glob(f"*/*/{CHECKPOINTS}")) if save_dir else []
    key = noted = _noted_key(store, given)
    if key is None and header.must_exist and (folders or save_dir is None):
        key = _stored_key(store, given)
    keys = {given, key or given}
    versions = set(map(folder_name, keys))
    # A run with no note may be from a release that gave each resumed fit another folder.
    searched = [it for it in folders if it.parent.name in versions or (not noted and it.parts[-3] == name)]
    for file in _newest_first(file for folder in searched for file in folder.glob("*.ckpt")):
        if file.parts[-3] in versions or _names_run(file, keys):
            return file.parts[-4], file.parts[-3]
    return name, folder_name(key or given)


def _noted_key(store: Store, run_id: str) -> str | None:
    for root in spool_roots(store):
        with contextlib.suppress(OSError, ValueError):
            return (root.with_name(_INDEX) / folder_name(run_id)).read_text() or None
    return None


def _stored_key(store: Store, run_id: str) -> str | None:
    with (
        contextlib.suppress(PerfkitError),
        default_settings({"MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}),
        store.reading() as client,
    ):
        run = find_run(client, run_id)
        return run.data.tags.get(KEY_TAG) if run else None
    return None


def _newest_first(files: Iterable[Path]) -> list[Path]:
    times = {}
    for file in files:
        with contextlib.suppress(OSError):
            times[file] = file.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def _names_run(checkpoint: Path, keys: Iterable[str]) -> bool:
    """Looks for the key in the checkpoint's pickle, without loading it."""
    pattern = rb"run_key.{1,12}(%b)" % b"|".join(re.escape(key.encode()) for key in keys)
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(checkpoint) as archive:
        pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(re.search(pattern, content, re.DOTALL) for content in pickles)
    return False
