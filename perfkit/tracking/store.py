"""Which MLflow store is meant, and how to open it. MLflow is imported only on opening."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from perfkit.errors import PerfkitError

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_FOLDER = "mlruns"
# Marks experiments whose artifacts lie beside the database, and so move with it.
MOVABLE_TAG = "perfkit.artifacts_beside_database"
# MLflow's own retries block a call to a dead server for minutes.
FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_SQLITE = "sqlite:///"
_CREATION_TIMEOUT_S = 600


@dataclass(frozen=True)
class Store:
    uri: str

    @classmethod
    def at(cls, uri: str) -> Store:
        """The store at `uri`, which stays the same store if the working directory changes."""
        if uri.lower().startswith(_SQLITE):
            path, mark, options = uri[len(_SQLITE) :].partition("?")
            return cls(f"{_SQLITE}{Path(os.path.expanduser(path)).absolute()}{mark}{options}")
        return cls(uri)

    @classmethod
    def chosen(cls, tracking_uri: str | os.PathLike[str] | None = None) -> Store:
        """The argument, else `MLFLOW_TRACKING_URI`, else `mlruns/mlflow.db`."""
        uri = str(tracking_uri or "").strip() or os.environ.get("MLFLOW_TRACKING_URI", "").strip()
        if not uri:
            return cls.at(f"{_SQLITE}{DEFAULT_FOLDER}/mlflow.db")
        remedy = f"Give a database such as {_SQLITE}mlruns/mlflow.db, or a server such as http://host:5000."
        if uri.lower().startswith("sqlite:"):
            path = uri[len(_SQLITE) :].partition("?")[0]
            if not uri.lower().startswith(_SQLITE) or path in ("", ":memory:") or os.path.isdir(path):
                raise PerfkitError(f"The tracking URI {uri!r} names no database file. {remedy}")
        is_folder = uri.lower().startswith("file:") or not ("://" in uri or uri == "databricks")
        if is_folder and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
            raise PerfkitError(
                f"The tracking URI {uri!r} means MLflow's file store, which MLflow refuses. {remedy} "
                "`mlflow migrate-filestore` moves old runs to a database."
            )
        return cls.at(uri)

    def __str__(self) -> str:
        return without_passwords(self.uri)

    @property
    def database(self) -> Path | None:
        """The file of an embedded store."""
        return Path(self.uri[len(_SQLITE) :].partition("?")[0]) if self.uri.startswith(_SQLITE) else None

    @property
    def folder(self) -> Path:
        """Where this store's local files go."""
        return self.database.parent if self.database else Path(DEFAULT_FOLDER).absolute()

    @property
    def artifact_root(self) -> str | None:
        """None where the server decides."""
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
            with _quiet_mlflow():
                SqlAlchemyStore(f"{_SQLITE}{partial}", self.artifact_root).engine.dispose()
            partial.replace(database)

    def client(self) -> MlflowClient:
        from mlflow import MlflowClient

        self.create()
        self.follow_move()
        return MlflowClient(self.uri)

    @contextlib.contextmanager
    def reading(self) -> Iterator[MlflowClient]:
        """A client that creates nothing, and whose failures are prompt refusals."""
        self.require()
        added = {name: value for name, value in FAIL_FAST.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield self.client()
        except PerfkitError:
            raise
        except Exception as error:
            raise PerfkitError(
                f"The MLflow store {self} cannot be read ({brief(error)}). Check the tracking URI."
            ) from error
        finally:
            for name in added:
                del os.environ[name]

    def require(self) -> None:
        if self.is_missing:
            raise PerfkitError(
                f"There is no MLflow store at {self.database}. Work in the folder where you trained, "
                "or name the store with MLFLOW_TRACKING_URI."
            )

    def follow_move(self) -> None:
        """MLflow stores absolute artifact paths, and has no call that changes them."""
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
                connection.execute(
                    "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?",
                    (old, root, experiment),
                )
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (root, experiment)
                )


def without_passwords(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


def brief(error: BaseException) -> str:
    """The first cause of an error, on one line."""
    while (cause := error.__cause__ or error.__context__) is not None and not error.__suppress_context__:
        error = cause
    return without_passwords(str(error).strip().partition("\n")[0])[:300] or type(error).__name__


def _holds_data(database: Path) -> bool:
    return database.is_file() and database.stat().st_size > 0


@contextlib.contextmanager
def _quiet_mlflow() -> Iterator[None]:
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
