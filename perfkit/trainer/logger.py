"""`mlflow_logger`: checks its arguments, and chooses the store and the run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.tracking.environment import has_mlflows_own_store, share_with_mlflow, users_tracking_uri
from perfkit.tracking.installed import can_migrate_file_store
from perfkit.tracking.redaction import DATABASE_SCHEMES, masked
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store, is_usual_run_id, tidy_run_id
from perfkit.trainer import autolog
from perfkit.trainer.background_logger import BackgroundLogger

_MAX_EXPERIMENT_NAME = 250


def mlflow_logger(
    experiment: str,
    *,
    run_name: str | None = None,
    tracking_uri: str | None = None,
    run_id: str | None = None,
    tags: Mapping[str, Any] | None = None,
    log_model: bool | Literal["all"] = False,
    best_model: bool | str = False,
    save_dir: str | os.PathLike | None = None,
    prefix: str = "",
    artifact_location: str | None = None,
    checkpoint_path_prefix: str = "",
) -> BackgroundLogger:
    """An `MLFlowLogger` that writes in the background.

    Inside `mlflow.start_run()`, or with `MLFLOW_RUN_ID` set, it logs to that run and leaves it open.

    Args:
        experiment: The experiment's name. It is created if need be.
        run_name: The run's name. MLflow makes one up otherwise.
        tracking_uri: The store. By default `MLFLOW_TRACKING_URI`, else `mlruns/mlflow.db`.
        run_id: An existing run to continue. A fit that resumes with unchanged settings needs none.
        tags: Tags for the run.
        log_model: Upload `ModelCheckpoint`'s files as they are saved. With True, the run keeps those that
            the callback keeps. With "all", it keeps every one.
        best_model: Log the best checkpoint as an MLflow model (True), and register it (under this name).
        save_dir: The folder for checkpoints and for the default store, in place of `mlruns`.
        prefix: Goes before the key of each of your metrics, with a hyphen.
        artifact_location: Where the experiment keeps its artifacts, if it has to be created.
        checkpoint_path_prefix: The run's artifact folder for checkpoints.
    """
    if not isinstance(experiment, str) or not 0 < len(experiment.strip()) <= _MAX_EXPERIMENT_NAME:
        raise PerfkitError(
            f"experiment={experiment!r:.60} is not a name. Give up to {_MAX_EXPERIMENT_NAME} characters."
        )
    if log_model not in (True, False, "all"):
        raise PerfkitError(f'log_model={log_model!r} is not understood. Give True, False or "all".')
    if tags is not None and not isinstance(tags, Mapping):
        raise PerfkitError(f'tags={tags!r:.60} is not a mapping. Give tags such as {{"team": "vision"}}.')
    _check_texts(prefix=prefix, checkpoint_path_prefix=checkpoint_path_prefix)
    if (within := PurePosixPath(checkpoint_path_prefix or "")).is_absolute() or ".." in within.parts:
        raise PerfkitError(
            f"checkpoint_path_prefix={checkpoint_path_prefix!r:.60} is not inside the run. Give a relative "
            'path, such as "checkpoints".'
        )
    is_name = isinstance(best_model, str) and re.fullmatch(r"[^\s/:@][^/:@\n]{0,249}", best_model)
    if not (is_name or isinstance(best_model, bool)):
        raise PerfkitError(
            f"best_model={best_model!r:.60} is not understood. Give True, or a name to register the model "
            "under, with no `/`, `:` or `@`."
        )
    _check_texts(paths=True, save_dir=save_dir, artifact_location=artifact_location)
    folder = Path(os.path.abspath(os.path.expanduser(save_dir))) if save_dir else None
    if folder and ("://" in str(save_dir) or folder.is_file()):
        raise PerfkitError(
            f"save_dir={masked(str(save_dir))!r:.60} is not a local folder. For remote storage, give "
            "artifact_location, or ModelCheckpoint's dirpath."
        )
    is_given = bool(str(tracking_uri or "").strip())
    is_default = not (is_given or users_tracking_uri())
    store = Store.chosen(f"sqlite:///{folder / 'mlflow.db'}" if folder and is_default else tracking_uri)
    if (location := os.fspath(artifact_location or "")) and store.database and ":/" not in location:
        location = os.path.abspath(os.path.expanduser(location))  # The writer may work elsewhere.
    if run_id is not None:
        run_id = tidy_run_id(str(run_id))
        # A server or a plugin may have ids of any form.
        if not is_usual_run_id(run_id) if store.scheme in DATABASE_SCHEMES else len(run_id.split()) != 1:
            raise PerfkitError(
                f"run_id={run_id!r:.60} is not a run id of {store}. To name a new run, use run_name."
            )
    if store.database and not store.database.exists() and any(store.folder.glob("*/meta.yaml")):
        remedy = (
            f"To convert them: mlflow migrate-filestore --source {store.folder} "
            f"--target sqlite:///{store.folder / 'old-runs.db'}"
            if can_migrate_file_store()
            else f"To log beside them, give tracking_uri={store.folder.as_uri()!r}."
        )
        warn(
            f"{store.folder} holds runs in MLflow's old file store, and the new database will not show them. "
            + remedy
        )
    name = None if run_name is None else str(run_name)
    run = TrackedRun(
        experiment,
        run_name=name,
        store=store,
        run_id=run_id,
        tags=tags,
        joins=True,
        store_is_given=is_given,
        artifact_location=location or None,
    )
    if is_default and not has_mlflows_own_store():  # Otherwise MLflow's calls may well mean that one.
        share_with_mlflow(store.uri)
    autolog.listen_to_autolog()
    return BackgroundLogger(
        run,
        log_model,
        best_model=best_model,
        folder=folder,
        prefix=prefix or "",
        checkpoint_path_prefix=str(within),
        shares_store=is_default,
    )


def _check_texts(*, paths: bool = False, **arguments: object) -> None:
    for name, value in arguments.items():
        if not (value is None or isinstance(value, (str, os.PathLike) if paths else str)):
            raise PerfkitError(f"{name}={value!r:.60} is not understood. Give a string.")
