"""Which run a logger writes to: a new one, a checkpoint's, one named by its id, or one that is open."""

from __future__ import annotations

import contextlib
import getpass
import os
import sys
import weakref
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.tracking.open_runs import open_run
from perfkit.tracking.redaction import with_masked_login
from perfkit.tracking.spool import Spool, SpoolHeader, now_ms, spool_roots
from perfkit.tracking.store import Store

ORIGIN_TAGS = ("mlflow.source.name", "mlflow.source.type", "mlflow.user")
# For each open run, the name and the copy of the logger that joined it first.
_JOINED: dict[str, tuple[str | None, str]] = {}


class Identity:
    """Which run a logger writes to.

    That can change until it is `settled`, which is when the store may first hear of the run.
    """

    def __init__(self, header: SpoolHeader, *, joins: bool, store_is_given: bool) -> None:
        """`joins`: log to an open run, if there is one when the run is first needed."""
        self.given = header
        self.store = Store(header.tracking_uri)
        self.roots = spool_roots(self.store)
        self._joins, self._store_is_given = joins, store_is_given
        self.settled = header.must_exist
        self.is_joined = False  # Then whoever opened the run ends it.
        self.was_begun_elsewhere = False
        self._changed_store = False  # to that of an open run
        self._copy = ""
        self._maker_waits = True  # for a note
        self._adopt_key(header.run_key)

    def _adopt_key(self, key: str) -> None:
        self.given = self.given.model_copy(update={"run_key": key})
        self._own_key, self.maker = key, os.getpid()
        self._notes = [root / f"{key}.continued" for root in self.roots if not self.given.must_exist]
        weakref.finalize(self, _remove_notes, self._notes, self.maker)

    @property
    def is_new(self) -> bool:
        """Whether this is a run of its own, rather than one that is continued or joined."""
        return not self.given.must_exist and self.given.run_key == self._own_key

    @property
    def header(self) -> SpoolHeader:
        if not self.settled and self.maker == os.getpid():
            self._read_notes()
        if self._joins and not self.is_joined and (found := open_run()):
            if not self.settled and self.is_new:
                self._join(*found)
            elif self.given.must_exist and found.run_id == self.given.run_key:
                self.is_joined = True
        return self.given

    def settle(self) -> None:
        self.settled = True
        self._maker_waits &= self.maker != os.getpid()

    def change(self, **fields: object) -> None:
        self.given = self.given.model_copy(update=fields)

    def renew(self) -> None:
        """Makes this copy a run of its own, unless the original has begun."""
        if not self.settled and self.is_new:
            self._adopt_key(new_key())
            self._copy = self._own_key
            self.change(created_ms=now_ms())

    def leave_note(self, spool: Spool) -> None:
        """Tells the process that made the logger which run its child began, as under `ddp_spawn`."""
        if self.maker != os.getpid() and self._notes and self._maker_waits:
            note = spool.folder.parent / self._notes[0].name
            with contextlib.suppress(PerfkitError):
                # Only a store that the maker does not know needs its whole path here.
                uri = with_masked_login(self.store.uri) if self._changed_store else str(self.store)
                self.given.model_copy(update={"tracking_uri": uri}).save(note)

    def _read_notes(self) -> None:
        for note in self._notes:
            with contextlib.suppress(PerfkitError):
                told = SpoolHeader.load(note)
                _remove_notes(self._notes, self.maker)
                self.change(**told.model_dump(include={"run_key", "run_name", "must_exist", "tags"}))
                if told.tracking_uri not in (str(self.store), with_masked_login(self.store.uri)):
                    named = Store.named()  # The child joined a run in another store.
                    is_named = with_masked_login(named.uri) == told.tracking_uri
                    self._use(named if is_named else Store(told.tracking_uri))
                self.settled = self.was_begun_elsewhere = True
                self._maker_waits = False
                self.is_joined = told.must_exist

    def _use(self, store: Store) -> None:
        self.store = store
        self.change(tracking_uri=store.uri)

    def _join(self, run_id: str, store: Store | None) -> None:
        self._joins = False
        if store and store != self.store and not store.is_same_as(self.store):
            if self._store_is_given:
                warn(
                    f"The open MLflow run {run_id} is in {store}, so this logger has a run of its own, in "
                    f"{self.store}. To log to the open run, leave tracking_uri out."
                )
                return
            self._use(store)
            self._changed_store = True
        name, tags = self.given.run_name, self.given.tags
        first_name, first_copy = _JOINED.setdefault(run_id, (name, self._copy))
        if name in (None, first_name) and self._copy in ("", first_copy):
            own_tags = {key: value for key, value in tags.items() if key not in ORIGIN_TAGS}
            self.change(run_key=run_id, must_exist=True, tags=own_tags)
            self.settled = self.is_joined = True
        else:  # Another fit of a sweep, which must not be merged with the first.
            self.change(tags={"mlflow.parentRunId": run_id} | tags)

    def __getstate__(self) -> dict[str, Any]:
        """Marks the pickle as a copy, which may get a run of its own, unless it is for a spawned rank."""
        is_spawning = get_spawning_popen() is not None
        if not self.settled and self.maker == os.getpid():
            self._read_notes()
        header = self.header if is_spawning else self.given
        public = header.model_copy(update={"tracking_uri": ""})  # The store guards its password.
        return vars(self) | {"given": public, "is_copy": not is_spawning}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self.store)
        if vars(self).pop("is_copy"):
            self.renew()


def new_key() -> str:
    return os.urandom(16).hex()


def origin() -> Mapping[str, str]:
    """Returns the tags that MLflow would add if this process created the run itself."""
    tags = {"mlflow.source.name": sys.argv[0] if sys.argv else "", "mlflow.source.type": "LOCAL"}
    with contextlib.suppress(OSError, KeyError, ImportError):
        tags["mlflow.user"] = getpass.getuser()
    return tags


def _remove_notes(notes: list[Path], maker: int) -> None:
    for note in notes if maker == os.getpid() else ():
        with contextlib.suppress(OSError):
            note.unlink()
