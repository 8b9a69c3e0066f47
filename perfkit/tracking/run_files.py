"""A run's files, by `runs:/` URI."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from perfkit.errors import PerfkitError
from perfkit.tracking.keys import CHECKPOINT_DIR_TAG, CHECKPOINT_TAGS, EARLIER_FOLDER
from perfkit.tracking.store import Store, default_settings, find_run, tidy_run_id

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_MOST_LISTED = 8


def is_run_uri(source: object) -> bool:
    return str(source).strip().lower().startswith("runs:")


def files_of_run(client: MlflowClient, store: Store, run_id: str, uri: str) -> tuple[Run, Any]:
    """Returns the run that `uri` names, and MLflow's `ArtifactRepository` for it."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    if (run := find_run(client, tidy_run_id(run_id))) is None:
        raise PerfkitError(
            f"{uri}: the store {store} has no such run, or none that this user may read. "
            "Check the id, and MLFLOW_TRACKING_URI."
        )
    # The client's own calls also ask for logged models, which an MLflow 2 server does not have.
    return run, get_artifact_repository(run.info.artifact_uri)


@contextlib.contextmanager
def downloaded_checkpoint(uri: str, store: Store) -> Iterator[str]:
    """Gives a temporary copy of the checkpoint at a `runs:/` URI.

    After the run's id comes the checkpoint's path, its folder, `best`, or `last`, which is the default.
    """
    match = re.fullmatch(r"runs:/+([^/\s]+)/*(.*?)/*", uri.strip(), re.IGNORECASE)
    if not match or ".." in PurePosixPath(match[2]).parts:
        raise PerfkitError(f"{uri}: not a run's checkpoint. Give runs:/<run id>/best, or the like.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with store.reading() as client, default_settings({"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}):
            run, files = files_of_run(client, store, match[1], uri)
            local = files.download_artifacts(_find(run, files, match[2] or "last", uri), folder)
        yield local


def _find(run: Run, files: Any, wanted: str, uri: str) -> str:
    alias = {"last": "latest"}.get(wanted, wanted)
    path = run.data.tags.get(CHECKPOINT_TAGS.get(alias, ""), wanted)
    beside = {file.path: file for file in files.list_artifacts(path.rpartition("/")[0] or None)}
    if path in beside and (not beside[path].is_dir or path.endswith(".ckpt")):
        return str(path)
    if path in beside and len(inside := list(_checkpoints_under(files, path))) == 1:
        return inside[0]
    if known := list(_checkpoints_under(files, None)):
        marked = [alias for alias, tag in CHECKPOINT_TAGS.items() if tag in run.data.tags]
        choices = ", ".join([*marked, *known][:_MOST_LISTED]).replace("latest", "last", "latest" in marked)
        raise PerfkitError(f"{uri}: the run has no such checkpoint. Give one of these: {choices}.")
    saved = run.data.tags.get(CHECKPOINT_DIR_TAG)
    raise PerfkitError(
        f"{uri}: the run holds no checkpoints. Train with mlflow_logger(..., log_model=True) to upload them"
        + (f", or give a file in {saved}, where this run saved its own." if saved else ".")
    )


def _checkpoints_under(files: Any, folder: str | None) -> Iterator[str]:
    for file in files.list_artifacts(folder):
        if file.path.endswith(".ckpt"):  # A sharded one is a folder.
            yield file.path
        elif file.is_dir and file.path != EARLIER_FOLDER:
            yield from _checkpoints_under(files, file.path)
