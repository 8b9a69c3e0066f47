"""Which MLflow store is meant, and how to open it. MLflow is imported only on opening."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sqlite3
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from filelock import FileLock

from perfkit.core.warn import logging_only
from perfkit.errors import PerfkitError
from perfkit.tracking import installed
from perfkit.tracking.environment import users_tracking_uri
from perfkit.tracking.redaction import DATABASE_SCHEMES, MASK, masked, redact, without_secrets
from perfkit.tracking.trouble import PermanentError, diagnose, http_status

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

DEFAULT_FOLDER = "mlruns"
# Marks experiments whose artifacts lie beside the database, and so move with it.
MOVABLE_TAG = "perfkit.artifacts_beside_database"
# MLflow's own retries block a call to a dead server for minutes.
FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_SQLITE = "sqlite:///"
_CREATION_TIMEOUT_S = 600
_REMEDY = f"Give a database such as {_SQLITE}mlruns/mlflow.db, or a server such as http://host:5000."
# For each URI with a secret that this process has pickled, the random name that the pickle has for it.
_PICKLED: dict[str, str] = {}


@dataclass(frozen=True, repr=False)
class Store:
    """An MLflow tracking store, named by its URI. `str` and `repr` hide the URI's secrets."""

    uri: str

    @classmethod
    def at(cls, uri: str) -> Store:
        """Returns the store at `uri`, which stays the same store if the working directory changes."""
        if uri.lower().startswith(_SQLITE):
            path, mark, options = uri[len(_SQLITE) :].partition("?")
            return cls(f"{_SQLITE}{Path(os.path.expanduser(path)).absolute()}{mark}{options}")
        folder = cls(uri).file_store
        return cls(folder.as_uri() if folder and "://" not in uri else uri)

    @classmethod
    def named(cls, tracking_uri: str | os.PathLike[str] | None = None) -> Store:
        """Returns the store of the argument, else of `MLFLOW_TRACKING_URI`, else `mlruns/mlflow.db`."""
        uri = str(tracking_uri or "").strip() or users_tracking_uri()
        return cls(uri or f"{_SQLITE}{DEFAULT_FOLDER}/mlflow.db")

    @classmethod
    def chosen(cls, tracking_uri: str | os.PathLike[str] | None = None) -> Store:
        """Returns the store that is `named`, or raises if the installed MLflow cannot use it."""
        installed.require_mlflow()
        store = cls.named(tracking_uri)
        uri, subject = store.uri, f"The tracking URI {str(store)!r}"
        if uri.lower().startswith("sqlite:"):
            path = uri[len(_SQLITE) :].partition("?")[0]
            if not uri.lower().startswith(_SQLITE) or path in ("", ":memory:") or os.path.isdir(path):
                raise PerfkitError(f"{subject} names no database file. {_REMEDY}")
        if not installed.supports_scheme(store.scheme):
            raise PerfkitError(
                f"{subject} has a scheme that neither MLflow nor an installed plugin knows. {_REMEDY} "
                "SageMaker's `arn:` needs the package sagemaker-mlflow, and `azureml:` needs azureml-mlflow."
            )
        if store.file_store and (masked(uri) != uri or re.match(r"[\w.]+:\d+(/|$)", uri)):
            raise PerfkitError(f"{subject} has no scheme. {_REMEDY}")
        if store.file_store and installed.refuses_file_store():
            raise PerfkitError(
                f"{subject} means MLflow's file store, which this MLflow refuses. {_REMEDY} "
                "`mlflow migrate-filestore` moves old runs to a database."
            )
        return cls.at(uri)

    def __str__(self) -> str:
        return masked(self.uri)

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the login out of a pickle, which may end up in a file, except for a spawned process."""
        public = without_secrets(self.uri)
        if public == self.uri or get_spawning_popen() is not None:
            return Store, (self.uri,)
        return _unpickled, (public, _PICKLED.setdefault(self.uri, os.urandom(8).hex()))

    @property
    def is_withheld(self) -> bool:
        """Whether the whole URI was left out of a file, because its secret could not be told from it."""
        return self.uri.endswith(f"//{MASK}")

    def is_same_as(self, other: Store) -> bool:
        """Whether the two differ in their logins at most, as far as `other` was kept."""
        ours, theirs = (Store(without_secrets(store.uri).rstrip("/")) for store in (self, other))
        return ours == theirs and (other.is_withheld or not theirs.is_withheld)

    @property
    def scheme(self) -> str:
        """What MLflow picks the kind of store by. A path, also one with a drive letter, gives "file"."""
        if self.uri == "databricks":
            return self.uri
        scheme = match[1].lower() if (match := re.match(r"([A-Za-z][A-Za-z\d+.-]+):", self.uri)) else "file"
        return scheme.partition("+")[0] if scheme.startswith(DATABASE_SCHEMES) else scheme

    @property
    def file_store(self) -> Path | None:
        """The folder of a store that MLflow keeps as plain files."""
        if self.scheme != "file":
            return None
        path = url2pathname(urlparse(self.uri).path) if self.uri.lower().startswith("file:") else self.uri
        return Path(os.path.abspath(os.path.expanduser(path)))

    @property
    def database(self) -> Path | None:
        """The file of an embedded store."""
        return Path(self.uri[len(_SQLITE) :].partition("?")[0]) if self.uri.startswith(_SQLITE) else None

    @property
    def folder(self) -> Path:
        """Where this store's local files go."""
        return self.database.parent if self.database else Path(DEFAULT_FOLDER).absolute()

    @property
    def has_room_in_folder(self) -> bool:
        """False where `folder` is a file store, which takes each folder in it for an experiment."""
        return self.file_store != self.folder

    @property
    def artifact_root(self) -> str | None:
        """The URI under which artifacts go, or None where the server decides."""
        return (self.folder / "artifacts").as_uri() if self.database else None

    @property
    def is_missing(self) -> bool:
        return self.database is not None and not _holds_data(self.database)

    def create(self) -> None:
        """Makes an embedded database that is missing. Safe when many processes do so at once."""
        database = self.database
        if database is None or _holds_data(database):
            return
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock"), timeout=_CREATION_TIMEOUT_S):
            if _holds_data(database):
                return
            # Built aside, because a kill amid the migrations leaves a database that never opens again.
            for stale in database.parent.glob(".perfkit-new-*"):
                if stale.name.endswith((f"-{database.name}", f"-{database.name}-journal")):
                    stale.unlink()
            partial = database.with_name(f".perfkit-new-{os.urandom(8).hex()}-{database.name}")
            with logging_only("mlflow", logging.WARNING), _syncing_once(partial):
                SqlAlchemyStore(f"{_SQLITE}{partial}", self.artifact_root).engine.dispose()
            # MLflow's own calls take no lock, and may have made it meanwhile.
            partial.unlink() if _holds_data(database) else partial.replace(database)

    def client(self) -> MlflowClient:
        from mlflow import MlflowClient

        if self.is_withheld:
            raise PermanentError(
                "its URI was not kept, as it holds a password", "Set MLFLOW_TRACKING_URI to it."
            )
        self.create()
        self.follow_move()
        if self.scheme not in DATABASE_SCHEMES:
            return MlflowClient(self.uri)
        from mlflow.store.db import utils

        with _replaced(utils, "MAX_RETRY_COUNT", 1):  # Or a wrong password is tried, and logged, for 100 s.
            return MlflowClient(self.uri)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds calls to a client: makes this MLflow's default store, and redacts their errors.

        Plugins and older clients look for the server there, whatever URI the client was given.
        `mlflow.set_tracking_uri` would also change the environment and reset the user's tracing.
        """
        from mlflow.tracking._tracking_service import utils

        try:
            with _replaced(utils, "_tracking_uri", self.uri):
                yield
        except PerfkitError:
            raise
        except Exception as error:
            if redact(shown := "".join(traceback.format_exception(error)), self.uri) == shown:
                raise
            error.args = (redact(str(error), self.uri),)
            if hasattr(error, "message"):
                error.message = error.args[0]
            raise error from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[MlflowClient]:
        """Gives a client that creates nothing, does not retry, and fails with a `PerfkitError`."""
        self.require()
        with default_settings(FAIL_FAST), self.in_use():
            try:
                yield self.client()
            except PerfkitError:
                raise
            except Exception as error:
                cause, remedy = diagnose(error, self.uri)
                raise PerfkitError(
                    f"The MLflow store {self} cannot be read ({cause}). {remedy or 'Check the tracking URI.'}"
                ) from None

    def require(self) -> None:
        if self.is_missing:
            raise PerfkitError(
                f"There is no MLflow store at {self.database}. Work in the folder where you trained, "
                "or name the store with MLFLOW_TRACKING_URI."
            )

    def follow_move(self) -> None:
        """Corrects the absolute artifact paths in a database that has moved. MLflow has no call for that."""
        if self.database is None:
            return
        stale = """SELECT experiment_id, artifact_location FROM experiments
                   JOIN experiment_tags USING (experiment_id) WHERE key = ? AND artifact_location != ?"""
        root = self.artifact_root
        # A read-only or busy database is still worth opening; the next opening tries again.
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(self.database)) as connection,
            connection,
        ):
            for experiment, old in connection.execute(stale, (MOVABLE_TAG, root)).fetchall():
                for table, column in (("runs", "artifact_uri"), ("logged_models", "artifact_location")):
                    connection.execute(
                        f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?",
                        (old, root, experiment),
                    )
                connection.execute(
                    "UPDATE model_versions SET storage_location = replace(storage_location, ?, ?)",
                    (f"{old}/", f"{root}/"),
                )
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (root, experiment)
                )


def find_run(client: MlflowClient, run_id: str) -> Run | None:
    """None if the store has no run of that id that this user may read.

    A server with logins answers "forbidden" for a run that does not exist, and others "invalid" for
    an id that is not of their kind.
    """
    try:
        return client.get_run(run_id)
    except Exception as error:
        is_no_server = getattr(error, "error_code", None) == "ENDPOINT_NOT_FOUND"
        if http_status(error) not in (400, 403, 404) or is_no_server:
            raise
        return None


def tidy_run_id(text: str) -> str:
    """Strips an id, and lowers its case if it is one of MLflow's own. Another store's may be any text."""
    text = text.strip()
    return text.lower() if is_usual_run_id(text) else text


def is_usual_run_id(text: str) -> bool:
    """Whether it is 32 hexadecimal digits, or a UUID."""
    return re.fullmatch(r"[\da-f]{8}(-?[\da-f]{4}){4}[\da-f]{8}", text, re.IGNORECASE) is not None


@contextlib.contextmanager
def default_settings(settings: dict[str, str]) -> Iterator[None]:
    """Sets those of MLflow's environment variables that the user has not."""
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _unpickled(public_uri: str, name: str) -> Store:
    """The store with its login, where this process or MLFLOW_TRACKING_URI has it."""
    known = (Store(uri) for uri, its_name in _PICKLED.items() if its_name == name)
    public, named = Store(public_uri), Store.named()
    return next(known, named if named.is_same_as(public) else public)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _holds_data(database: Path) -> bool:
    return database.is_file() and database.stat().st_size > 0


@contextlib.contextmanager
def _syncing_once(database: Path) -> Iterator[None]:
    """Writes a new database to disk at the end, not at each of the migrations' many commits.

    On a busy machine those waits take seconds, for which a run's first points would not show.
    """
    from sqlalchemy import event
    from sqlalchemy.pool import Pool

    def on_connect(connection: Any, _: Any) -> None:
        if isinstance(connection, sqlite3.Connection):
            *_, file = connection.execute("PRAGMA database_list").fetchone()
            if Path(file).name == database.name:
                connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    event.listen(Pool, "connect", on_connect)
    try:
        yield
    finally:
        event.remove(Pool, "connect", on_connect)
    with database.open("r+b") as file:
        os.fsync(file.fileno())
