"""An `MLFlowLogger` that never makes training wait for the store."""

from __future__ import annotations

import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_utilities.core.rank_zero import rank_zero_only

from perfkit.errors import PerfkitError, PerfkitWarning
from perfkit.tracking.installed import can_migrate_file_store
from perfkit.tracking.redaction import DATABASE_SCHEMES
from perfkit.tracking.run import TrackedRun, status_after
from perfkit.tracking.store import Store, is_usual_run_id, tidy_run_id
from perfkit.tracking.trouble import brief
from perfkit.training.packages import PACKAGES, from_each_package

STOCK_LOGGERS = from_each_package("loggers", "MLFlowLogger")
_MAX_EXPERIMENT_NAME = 250

if TYPE_CHECKING:
    from pytorch_lightning.loggers import MLFlowLogger
else:

    class MLFlowLogger(*STOCK_LOGGERS):
        """A logger that either package's trainer accepts."""


def mlflow_logger(
    experiment: str,
    *,
    run_name: str | None = None,
    tracking_uri: str | None = None,
    run_id: str | None = None,
    tags: Mapping[str, Any] | None = None,
    log_model: bool | Literal["all"] = False,
) -> BackgroundLogger:
    """An `MLFlowLogger` that writes in the background.

    Args:
        experiment: The experiment's name. It is created if need be.
        run_name: The run's name. MLflow makes one up otherwise.
        tracking_uri: The store. By default `MLFLOW_TRACKING_URI`, else `mlruns/mlflow.db`.
        run_id: An existing run to continue. A fit that resumes from a checkpoint needs none.
        tags: Tags for the run.
        log_model: Upload `ModelCheckpoint`'s files: at the end (True), or as they are saved ("all").
    """
    if not isinstance(experiment, str) or not 0 < len(experiment.strip()) <= _MAX_EXPERIMENT_NAME:
        raise PerfkitError(
            f"experiment={experiment!r:.60} is not a name. Give up to {_MAX_EXPERIMENT_NAME} characters."
        )
    if log_model not in (True, False, "all"):
        raise PerfkitError(f'log_model={log_model!r} is not understood. Give True, False or "all".')
    if tags is not None and not isinstance(tags, Mapping):
        raise PerfkitError(f'tags={tags!r:.60} is not a mapping. Give tags such as {{"team": "vision"}}.')
    store = Store.chosen(tracking_uri)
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
        warnings.warn(
            f"{store.folder} holds runs in MLflow's old file store, and the new database will not show them. "
            + remedy,
            PerfkitWarning,
            stacklevel=2,
        )
    name = None if run_name is None else str(run_name)
    return BackgroundLogger(
        TrackedRun(experiment, run_name=name, store=store, run_id=run_id, tags=tags), log_model
    )


class BackgroundLogger(MLFlowLogger):
    """Only `run_id`, `experiment_id` and calls on `experiment` wait for the store."""

    def __init__(self, run: TrackedRun, log_model: bool | Literal["all"]) -> None:
        # The stock initialiser is skipped, because it connects to the store.
        self.run = run
        self.tags = dict(run.header.tags)
        self._experiment: Any = _LazyClient(run.store)
        self._experiment_name, self._run_name = run.header.experiment, run.header.run_name
        self._folder = run.store.folder if run.store.has_room_in_folder else None
        self._run_id = run.header.run_key if run.header.must_exist else None
        self._log_model = log_model
        self._logged_model_time = {}
        self._checkpoint_callback = None
        self._checkpoint_path_prefix = ""  # Lightning 2.5.1 reads it.

    @property
    def _tracking_uri(self) -> str:  # type: ignore[override]
        """Not stored, so that no pickle of the logger holds a password."""
        return self.run.store.uri

    @property
    def experiment(self) -> Any:
        """An `MlflowClient` that connects on first use. Off rank 0 its calls do nothing."""
        return self._experiment if _is_rank_zero() else _SilentClient()

    @property
    def run_id(self) -> str | None:
        return self.run.ids()[0] if _is_rank_zero() else None

    @property
    def experiment_id(self) -> str | None:
        return self.run.ids()[1] if _is_rank_zero() else None

    @property
    def name(self) -> str:
        """The experiment's name, made safe as the name of a checkpoint folder."""
        return _folder_name(self.run.header.experiment)[:60]

    @property
    def version(self) -> str:
        return _folder_name(self.run.header.run_key)[:250]

    @property
    def save_dir(self) -> str | None:
        if self._folder is None:
            return None
        nearest = next(folder for folder in (self._folder, *self._folder.parents) if os.path.exists(folder))
        return str(self._folder) if nearest.is_dir() and os.access(nearest, os.W_OK) else None

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.run.log_metrics(metrics, step)

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        stock = import_module(f"{PACKAGES[0]}.loggers.mlflow")
        self.run.log_params(stock._flatten_dict(stock._convert_params(params)))

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call that shows a logger its trainer, which it needs if no perfkit callback is there."""
        from perfkit.training.run_keeper import RunKeeper

        if (trainer := getattr(model, "_trainer", None)) is not None:
            RunKeeper.of(trainer).continue_checkpoints_run(trainer)

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        if self._checkpoint_callback:
            self._scan_and_log_checkpoints(self._checkpoint_callback)
        failure = status_after(sys.exception() or RuntimeError())
        self.run.close("FINISHED" if status.lower() in ("success", "finished") else failure)

    @rank_zero_only
    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        client, self._experiment = self._experiment, _SpoolingClient(self.run)
        try:
            super()._scan_and_log_checkpoints(checkpoint_callback)
        except Exception as error:
            warnings.warn(f"A checkpoint was not logged ({brief(error)}).", PerfkitWarning, stacklevel=2)
        finally:
            self._experiment = client


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w.\- ]|^\.", "_", text)


def _is_rank_zero() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


class _LazyClient:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyClient, (self._store,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._client is None:
            with self._store.in_use():
                self._client = self._store.client()
        member = getattr(self._client, name)
        return self._store.in_use()(member) if callable(member) else member


class _SilentClient:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class _SpoolingClient:
    """Takes the stock logger's checkpoint uploads."""

    def __init__(self, run: TrackedRun) -> None:
        self._run = run

    def log_artifact(self, run_id: object, local_path: str | Path, artifact_path: str | Path) -> None:
        self._run.log_file(Path(artifact_path, Path(local_path).name).as_posix(), local_path)

    def log_artifacts(self, run_id: object, local_dir: str, artifact_path: str | Path) -> None:
        for file in Path(local_dir).iterdir():
            self.log_artifact(run_id, file, artifact_path)
