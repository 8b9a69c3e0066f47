"""Delivers the spools that runs left behind."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from perfkit.errors import PerfkitError
from perfkit.tracking.spool import Spool, spool_roots
from perfkit.tracking.store import DEFAULT_FOLDER, Store
from perfkit.tracking.trouble import Trouble
from perfkit.tracking.writer_process import LateWriter


@dataclass(frozen=True)
class SyncResult:
    """What `perfkit sync` says about one spool."""

    message: str
    failed: bool = False
    notices: list[str] = field(default_factory=list)


def undelivered_warning(spool: Spool, store: Store, trouble: Trouble) -> str:
    command = "perfkit sync"
    if store.database and store.folder != Path(DEFAULT_FOLDER).absolute():
        command += f" --tracking-uri {store}"
    if trouble.remedy:
        return (
            f"The MLflow store {store} cannot be logged to ({trouble.cause}). {trouble.remedy} Nothing is "
            f"lost: what is logged waits in {spool.folder}, and `{command}` sends it once that is done."
        )
    return (
        f"The MLflow store {store} is failing ({trouble.cause}). What is logged waits in {spool.folder}, "
        f"and is sent if the store is back before the run ends. Otherwise send it with `{command}`."
    )


def deliver_leftovers(store: Store, experiment: str | None = None) -> Iterator[SyncResult]:
    """Sends each spool that is left, here or beside `store`, to the store that it was written for.

    If a spool cannot be sent, the login in `store` is tried, where that is the same store. After
    that, a run that could not be created goes to `experiment`.
    """
    here = Store.at(f"sqlite:///{DEFAULT_FOLDER}/mlflow.db")
    roots = dict.fromkeys([*spool_roots(store), *spool_roots(here)])
    for root in filter(os.path.isdir, roots):
        for folder in [root, *filter(os.path.isdir, root.glob("*"))]:
            if os.path.exists(folder) and not os.access(folder, os.R_OK | os.X_OK):
                yield SyncResult(f"{folder} cannot be read. Run `perfkit sync` as its owner.", failed=True)
    spools = [spool for root in roots for spool in Spool.all_under(root)]
    with contextlib.closing(_Writers()) as writers:
        for spool in sorted(spools, key=lambda spool: spool.folder.name):  # oldest first
            try:
                yield _deliver(spool, store, experiment, writers)
            except PerfkitError as error:
                if spool.folder.exists():  # Otherwise its own writer finished meanwhile.
                    yield SyncResult(str(error), failed=True)
            except OSError as error:
                yield SyncResult(
                    f"{spool.folder} cannot be sent ({error.strerror}). Make it writable.", failed=True
                )


def _deliver(spool: Spool, given: Store, experiment: str | None, writers: _Writers) -> SyncResult:
    header, store = spool.read_header(), spool.store()
    name = repr(header.run_name or header.run_key)
    try:
        with spool.lock("producer").acquire(timeout=0):
            with spool.lock("writer").acquire(timeout=0):
                pass
            trouble, notices, has_run = writers.send(spool, store)
            if trouble and given != store and given.is_same_as(store):
                trouble, notices, has_run = writers.send(spool, store := given)
            is_new = not (has_run or header.must_exist or spool.delivered())
            if trouble and trouble.remedy and is_new and experiment not in (None, header.experiment):
                spool.write_header(moved := header.model_copy(update={"experiment": experiment}))
                trouble, notices, has_run = writers.send(spool, store)
                if has_run:
                    header = moved
                else:
                    spool.write_header(header)
    except Timeout:
        message = f"Run {name} of {header.experiment!r} is still being written or sent by another process"
        if spool.is_sent() or not spool.folder.exists():
            return SyncResult(f"{message}, and the store has all of it so far.")
        return SyncResult(f"{message}, and some of it is waiting. Try again when that ends.", failed=True)
    if trouble is None:
        spool.remove()
        return SyncResult(f"Sent run {name} of {header.experiment!r} to {store}.", notices=notices)
    message = (
        f"Run {name} of {header.experiment!r} was not sent to {store} ({trouble.cause}). "
        f"{trouble.remedy or 'Try again when the store works.'} "
        f"The run stays in {spool.folder}; deleting that folder drops it."
    )
    return SyncResult(message, failed=True, notices=notices)


class _Writers:
    """Keeps the last writer for the next spool of its store, because starting one takes seconds."""

    def __init__(self) -> None:
        self._idle: dict[Store, LateWriter] = {}

    def send(self, spool: Spool, store: Store) -> tuple[Trouble | None, list[str], bool]:
        """Sends a spool. Returns why that failed if it did, the notices, and whether the run exists."""
        if store not in self._idle or not self._idle[store].go_on_with(spool):
            self.close()
        writer = self._idle.pop(store, None) or LateWriter(spool, store)
        if is_sent := writer.wait():
            self._idle[store] = writer
        trouble = None if is_sent else writer.trouble or Trouble("its writer ended")
        return trouble, writer.notices, writer.run_id is not None

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].finish()
