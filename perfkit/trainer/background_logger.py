"""The logger that `mlflow_logger` returns. Training never waits for its store."""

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

from perfkit.core.warn import warn_on_error
from perfkit.formats.files import write_atomically
from perfkit.patches import Patches
from perfkit.tracking.environment import share_with_mlflow
from perfkit.tracking.keys import CHECKPOINT_DIR_TAG, MODEL_TAG
from perfkit.tracking.run import TrackedRun, status_after
from perfkit.tracking.run_folders import CHECKPOINTS, find_folder, folder_name, note_run
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import short_error
from perfkit.trainer import autolog, cli_config
from perfkit.trainer.batches import evident_batch_size
from perfkit.trainer.best_model import log_best_model
from perfkit.trainer.checkpoint_uploads import CheckpointUploads, main_saver
from perfkit.trainer.model_signature import first_rows
from perfkit.trainer.packages import PACKAGES
from perfkit.trainer.run_checkpoints import STOCK_LOGGERS
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.run_resuming import ResumableLogger
from perfkit.trainer.run_settings import Settings, logged_by_hand
from perfkit.trainer.spawned import ReturnsResults

if TYPE_CHECKING:
    from pytorch_lightning.loggers import MLFlowLogger
else:

    class MLFlowLogger(*STOCK_LOGGERS):
        """A logger that either package's trainer accepts."""


class BackgroundLogger(MLFlowLogger, ResumableLogger, ReturnsResults):
    """The `MLFlowLogger` of `mlflow_logger`, which writes through a spool.

    Only `run_id`, `experiment_id`, `model_uri` and calls on `experiment` wait for the store.
    """

    _shown = ("run_id",)

    def __init__(
        self,
        run: TrackedRun,
        log_model: bool | Literal["all"],
        *,
        best_model: bool | str = False,
        folder: Path | None = None,
        prefix: str = "",
        checkpoint_path_prefix: str = "",
        shares_store: bool = False,
    ) -> None:
        """`shares_store`: reading `run_id` points MLflow's own calls at the store."""
        # The stock initialiser is skipped, because it connects to the store.
        self.run = run
        header = run.identity.given  # Which run is open counts when the run is first needed, not now.
        self.tags = dict(header.tags)
        self.early_settings: Settings = {}
        self.users_params: set[str] = set()  # the keys given to `log_hyperparams`
        self._experiment: Any = _LazyClient(run)
        self._experiment_name, self._run_name = header.experiment, header.run_name
        folder = folder or run.store.folder
        self._folder = None if folder == run.store.file_store else folder
        self._found: dict[str, tuple[str, str]] = {}  # The name and version, by the run's key.
        self._run_id = header.run_key if header.must_exist else None
        self._uploads = (
            CheckpointUploads(run, checkpoint_path_prefix, log_model == "all") if log_model else None
        )
        self._best_model, self._prefix, self._shares_store = best_model, prefix, shares_store
        self._metric_keys: set[str] = set()
        self._home: Path | None = None  # the run's own folder on this machine
        self._configs: dict[str, str] = {}  # by file name, until it is certain which folder that is
        self._fitted: Any = None  # the trainer, from the end of a fit until `finalize`
        self._example: Any = None
        self._patches = Patches()

    def __copy__(self) -> Self:
        """Returns a deep copy, which has a run of its own if this one has not begun."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fitted": None, "_example": None, "_patches": Patches()}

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
        self._return_results(trainer)
        RunLog(trainer)
        savers = cli_config.take_over_saving(trainer, self)
        with warn_on_error(lambda error: f"perfkit could not log the config ({short_error(error)})."):
            for saver in savers if _is_rank_zero() else ():
                text, name = cli_config.config_text(saver, self.run.store), saver.config_filename
                if trainer.state.fn == "fit":
                    self._configs[name] = text
                elif self.run.identity.given.must_exist:  # The fit's own must stay.
                    name = f"{trainer.state.fn.value}/{name}"
                self.run.log_artifact(name, text)

    def _where_results_are(self, name: str) -> str | None:
        shares_run = self.last_copy is not None and self.last_copy.version == self.version
        return None if shares_run else super()._where_results_are(name)

    @property
    def run_id(self) -> str | None:
        if not _is_rank_zero():
            return None
        run_id, _ = self.run.ids()
        if self._shares_store:
            share_with_mlflow(self.run.store.uri)
        return run_id

    @property
    def model_uri(self) -> str | None:
        """Where `best_model` has put the model, such as `models:/resnet/3`. None before a fit has ended."""
        run_id = self.run_id
        return self._experiment.get_run(run_id).data.tags.get(MODEL_TAG) if run_id else None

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
        if self._prefix:
            metrics = {f"{self._prefix}{self.LOGGER_JOIN_CHAR}{key}": it for key, it in metrics.items()}
        self._metric_keys.update(metrics)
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
        self.users_params.update(flat)
        self.run.log_params(flat)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Shows the logger its trainer, also where the stage did not begin by reading `experiment`."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            RunLog(trainer).continue_checkpoints_run(trainer)

    # What `RunLog` calls, on rank 0.

    def begin_fit(self, trainer: Any) -> None:
        """Shows the run as running. By now it is certain which run that is, and so which folder."""
        self.run.begin()
        if self._uploads:
            self._uploads.begin_fit(trainer.checkpoint_callbacks)
        savers = [main_saver(trainer.checkpoint_callbacks), *trainer.checkpoint_callbacks]
        if folders := [str(saver.dirpath) for saver in savers if getattr(saver, "dirpath", None)]:
            self.run.log_tags({CHECKPOINT_DIR_TAG: folders[0]})
        own = (self.name, self.version, CHECKPOINTS)
        homes = [Path(folder).parent for folder in folders if Path(folder).parts[-3:] == own]
        if self._configs and self.save_dir:
            homes.append(Path(self.save_dir, self.name, self.version))
        self._home = next(iter(homes), None)
        if autolog.is_shared(self.run):
            autolog.align_metrics(trainer, self._metric_keys, self._patches)
        while self._home and self._configs:
            name, text = self._configs.popitem()
            write_atomically(self._home / name, text.encode())

    def see_batch(self, batch: Any, trainer: Any) -> None:
        if self._best_model:
            self._example = first_rows(batch, evident_batch_size(batch, trainer))

    def end_fit(self, trainer: Any) -> None:
        """Has `finalize` log the best model. Until then, callbacks and the model may have hooks to remove."""
        self._fitted = trainer if self._best_model else None
        if self._uploads:  # A resumed fit with nothing left to train has not begun.
            self._uploads.begin_fit(trainer.checkpoint_callbacks)

    # What Lightning calls.

    @rank_zero_only
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._uploads:
            self._uploads.after_save(checkpoint_callback)
        self._note_run()

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        fitted, example, self._fitted, self._example = self._fitted, self._example, None, None
        is_success = status.lower() in ("success", "finished")
        status = "FINISHED" if is_success else status_after(sys.exception() or RuntimeError())
        self._patches.undo()
        if self._uploads:
            self._uploads.end_stage()
        if fitted and is_success:
            name = self._best_model if isinstance(self._best_model, str) else None
            log_best_model(self.run, fitted, example, name)
        self.run.close(status)
        self._note_run()
        if status == "KILLED":
            autolog.end_as_killed(self.run)

    def _note_run(self) -> None:
        if self._home and os.path.isdir(self._home):
            note_run(self._home, self.run.header, self.run.known_id)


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
