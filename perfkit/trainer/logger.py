"""An `MLFlowLogger` that never makes training wait for the store."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from lightning_utilities.core.rank_zero import rank_zero_only

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.tracking.installed import can_migrate_file_store
from perfkit.tracking.keys import digest
from perfkit.tracking.redaction import DATABASE_SCHEMES
from perfkit.tracking.run import TrackedRun, status_after
from perfkit.tracking.run_folders import find_folder, folder_name
from perfkit.tracking.store import Store, is_usual_run_id, tidy_run_id
from perfkit.tracking.trouble import short_error
from perfkit.trainer.packages import PACKAGES
from perfkit.trainer.run_log import STOCK_LOGGERS, RunLog
from perfkit.trainer.run_resuming import ResumableLogger
from perfkit.trainer.run_settings import Settings, logged_by_hand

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

    Inside `mlflow.start_run()`, or with `MLFLOW_RUN_ID` set, it logs to that run and leaves it open.

    Args:
        experiment: The experiment's name. It is created if need be.
        run_name: The run's name. MLflow makes one up otherwise.
        tracking_uri: The store. By default `MLFLOW_TRACKING_URI`, else `mlruns/mlflow.db`.
        run_id: An existing run to continue. A fit that resumes with unchanged settings needs none.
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
        warn(
            f"{store.folder} holds runs in MLflow's old file store, and the new database will not show them. "
            + remedy
        )
    name = None if run_name is None else str(run_name)
    is_given = bool(str(tracking_uri or "").strip())
    run = TrackedRun(
        experiment, run_name=name, store=store, run_id=run_id, tags=tags, joins=True, store_is_given=is_given
    )
    return BackgroundLogger(run, log_model)


class BackgroundLogger(MLFlowLogger, ResumableLogger):
    """The `MLFlowLogger` of `mlflow_logger`, which writes through a spool.

    Only `run_id`, `experiment_id` and calls on `experiment` wait for the store.
    """

    def __init__(self, run: TrackedRun, log_model: bool | Literal["all"]) -> None:
        # The stock initialiser is skipped, because it connects to the store.
        self.run = run
        header = run.identity.given  # Which run is open counts when the run is first needed, not now.
        self.tags = dict(header.tags)
        self.early_settings: Settings = {}
        self._experiment: Any = _LazyClient(run)
        self._experiment_name, self._run_name = header.experiment, header.run_name
        self._folder = run.store.folder if run.store.has_room_in_folder else None
        self._found: dict[str, tuple[str, str]] = {}  # The name and version, by the run's key.
        self._run_id = header.run_key if header.must_exist else None
        self._uploads = ModelUploads(run)
        self._savers: dict[str, Any] = {}
        self._log_model = log_model
        self._logged_model_time = {}
        self._checkpoint_callback = None
        self._checkpoint_path_prefix = ""  # Lightning 2.5.1 reads it.

    def __copy__(self) -> Self:
        """Returns a deep copy, which has a run of its own if this one has not begun."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_savers": {}}

    @property
    def _tracking_uri(self) -> str:  # type: ignore[override]
        """The store's URI. It is no attribute, so that no pickle of the logger holds a password."""
        return self.run.store.uri

    @property
    def experiment(self) -> Any:
        """An `MlflowClient` that connects on first use. Off rank 0 its calls do nothing."""
        # Each stage begins by reading this. No hook shows a logger its trainer before a checkpoint loads.
        if (caller := sys._getframe(1)).f_code.co_name == "_call_setup_hook":
            self._enter_stage(caller.f_locals["trainer"])
        return self._experiment if _is_rank_zero() else _SilentClient()

    def _enter_stage(self, trainer: Any) -> None:
        if _is_rank_zero():
            self.run.enter_stage(is_alone=trainer.world_size == 1 and trainer.strategy.launcher is None)
        RunLog(trainer)

    @property
    def run_id(self) -> str | None:
        return self.run.ids()[0] if _is_rank_zero() else None

    @property
    def experiment_id(self) -> str | None:
        return self.run.ids()[1] if _is_rank_zero() else None

    @property
    def name(self) -> str:
        """The experiment's name, made safe as the name of a checkpoint folder."""
        return self._name_and_version()[0]

    @property
    def version(self) -> str:
        """The name of the run's folder, which is the same in each fit of the run."""
        return self._name_and_version()[1]

    def _name_and_version(self) -> tuple[str, str]:
        header = self.run.header
        name = folder_name(header.experiment)[:60]
        if self.run.identity.is_new:
            return name, folder_name(header.run_key)
        if header.run_key not in self._found:
            self._found[header.run_key] = find_folder(header, self._folder if self.save_dir else None, name)
        return self._found[header.run_key]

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
        flat: dict[str, Any] = {}
        for key, value in stock._convert_params(params).items():
            for name, leaf in stock._flatten_dict({key: value}).items():
                while name in flat:  # as from {"a/b": 1, "a": {"b": 2}}
                    name += "_"
                flat[name] = leaf
        if not self.run.identity.settled:
            with contextlib.suppress(Exception):  # A value that cannot be hashed cannot be compared.
                self.early_settings |= logged_by_hand(flat)
        self.run.log_params(flat)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Shows the logger its trainer, also where the stage did not begin by reading `experiment`."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            RunLog(trainer).continue_checkpoints_run(trainer)

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        super().after_save_checkpoint(checkpoint_callback)
        if self._checkpoint_callback is not None:  # The stock logger remembers only the last one.
            self._checkpoint_callback = None
            self.upload_at_the_end(checkpoint_callback)

    def upload_at_the_end(self, saver: Any) -> None:
        """Has `finalize` upload this `ModelCheckpoint`'s files, if `log_model` is True."""
        if self._log_model is True:
            self._savers[f"{saver.state_key} {getattr(saver, 'dirpath', '')}"] = saver

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        savers, self._savers = self._savers, {}
        for saver in savers.values():
            self._scan_and_log_checkpoints(saver)
        failure = status_after(sys.exception() or RuntimeError())
        self.run.close("FINISHED" if status.lower() in ("success", "finished") else failure)

    @rank_zero_only
    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        client, self._experiment = self._experiment, self._uploads
        try:
            super()._scan_and_log_checkpoints(checkpoint_callback)
        except Exception as error:
            self._uploads.log_the_rest(checkpoint_callback, self._logged_model_time, error)
        finally:
            self._experiment = client


def _is_rank_zero() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


class _LazyClient:
    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._clients: dict[Store, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyClient, (self._run,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        store = Store(self._run.header.tracking_uri)
        if store not in self._clients:
            with store.in_use():
                self._clients[store] = store.client()
        member = getattr(self._clients[store], name)
        return store.in_use()(member) if callable(member) else member


class _SilentClient:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class ModelUploads:
    """Stands in for the `MlflowClient` while Lightning uploads checkpoints, and spools the files."""

    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._sources: dict[str, str] = {}  # The checkpoint in each artifact folder.
        self._folder = ""  # of the last checkpoint, whose notes follow it

    def log_artifact(self, run_id: object, local_path: str | Path, artifact_path: str | Path) -> None:
        """Spools a checkpoint. If two `ModelCheckpoint`s use one file name, each gets a folder."""
        source, folder = os.path.abspath(local_path), Path(artifact_path)
        if self._sources.setdefault(folder.as_posix(), source) != source:
            folder = folder.parent / f"{Path(source).parent.name}-{digest(source, 8)}" / folder.name
        self._folder = folder.as_posix()
        self._run.log_file(f"{self._folder}/{Path(source).name}", source)

    def log_artifacts(self, run_id: object, local_dir: str, artifact_path: str | Path) -> None:
        for file in Path(local_dir).iterdir():
            self._run.log_file(f"{self._folder}/{file.name}", file)

    def log_the_rest(self, saver: Any, logged: dict[str, float], error: Exception) -> None:
        """Spools the checkpoints that Lightning skipped after failing to write one's metadata."""
        scan = import_module(f"{PACKAGES[0]}.loggers.utilities")._scan_checkpoints
        try:
            for saved_at, path, *_ in scan(saver, logged):
                if os.path.abspath(path) not in self._sources.values() or path in logged:
                    self.log_artifact(None, path, Path(path).stem)
                logged[path] = saved_at
            message = f"Checkpoints are logged without their metadata ({short_error(error)})."
        except Exception as again:
            message = f"A checkpoint was not logged ({short_error(again)})."
        warn(message)
