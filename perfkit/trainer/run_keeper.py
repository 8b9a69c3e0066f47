"""The callback that perfkit adds to a trainer, to begin, describe, resume and flush its run."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.errors import PerfkitWarning
from perfkit.formats.files import write_atomically
from perfkit.tracking.run import Point, TrackedRun
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import short_error
from perfkit.tracking.values import artifact_path, as_bytes
from perfkit.trainer import run_resuming as resuming
from perfkit.trainer.batches import evident_batch_size
from perfkit.trainer.logger import STOCK_LOGGERS, BackgroundLogger
from perfkit.trainer.packages import Callback
from perfkit.trainer.run_params import describe_run
from perfkit.trainer.run_resuming import CHECKPOINT_KEY as CHECKPOINT_KEY
from perfkit.trainer.run_settings import Settings, settings_of

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class MLflowDestination:
    """perfkit's logger or a stock one: both are written to through a spool."""

    keeps_artifacts = True

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.is_stock = not isinstance(logger, BackgroundLogger)
        if self.is_stock:
            store, experiment = Store.at(logger._tracking_uri), logger._experiment_name
            self.run = TrackedRun(experiment, run_name=logger._run_name, store=store, run_id=logger.run_id)
        else:
            self.run = logger.run
        self.log_points = self.run.log_points
        self.log_params = self.run.log_params
        self.log_artifact = self.run.log_artifact


class OtherDestination:
    """Any other logger. Artifacts go in its folder, if it has one on this machine."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        folder = getattr(logger, "log_dir", None)
        self._folder = Path(folder) if isinstance(folder, str | Path) and "://" not in str(folder) else None
        self.keeps_artifacts = self._folder is not None

    def log_points(self, points: Sequence[Point]) -> None:
        for _, step, metrics in points:
            self.logger.log_metrics(dict(metrics), step)

    def log_params(self, params: Mapping[str, object]) -> None:
        self.logger.log_hyperparams(dict(params))

    def log_artifact(self, path: str, content: str | bytes) -> None:
        if self._folder:
            write_atomically(self._folder / artifact_path(path), as_bytes(content))


class LightCallback(Callback):
    """Lightning spends microseconds on each hook of each callback, but skips a hook that is None."""

    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]


class RunKeeper(LightCallback):
    """It stays with its trainer, so that a checkpoint saved after `fit` also names the run."""

    on_train_batch_start: Any = None
    on_train_batch_end: Any = None  # Set for the first batch only.

    def __init__(self) -> None:
        self.destinations: list[MLflowDestination | OtherDestination] = []
        self.params: dict[str, str] = {}
        self.pictures: dict[str, str] = {}  # These two are for the run's report.
        self._faults: set[str] = set()
        self._settings: Settings = {}  # as the fit began
        self._has_resumed = False

    @classmethod
    def of(cls, trainer: Trainer) -> RunKeeper:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        keeper = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if keeper is None:
            keeper = cls()
            callbacks.append(keeper)
        keeper._connect(trainer)
        return keeper

    def _connect(self, trainer: Trainer) -> None:
        known = {id(destination.logger): destination for destination in self.destinations}
        self.destinations = []
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if type(logger).__name__ != "DummyLogger":
                kind = MLflowDestination if isinstance(logger, STOCK_LOGGERS) else OtherDestination
                with self._guarded(logger):
                    self.destinations.append(known.get(id(logger)) or kind(logger))

    @property
    def run_name(self) -> str | None:
        return next((destination.run.header.run_name for destination in self._mlflow()), None)

    def send(self, method: str, *args: Any) -> None:
        for destination in self.destinations:
            with self._guarded(destination.logger):
                getattr(destination, method)(*args)

    def log_params(self, params: Mapping[str, object]) -> None:
        self.params |= {key: str(value) for key, value in params.items()}
        self.send("log_params", params)

    def log_artifact(self, path: str, content: str | bytes) -> None:
        if path.endswith(".svg") and self.destinations:
            self.pictures[path] = as_bytes(content).decode(errors="replace")
        self.send("log_artifact", path, content)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._connect(trainer)
        self._has_resumed = False
        if stage == "fit":
            self._settings = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if runs := [destination.run for destination in self._mlflow()]:
            with self._guarded(self):
                checkpoint[CHECKPOINT_KEY] = resuming.run_state(runs, self._first_settings(trainer))

    def _first_settings(self, trainer: Trainer) -> Settings:
        if not self._settings:
            self._settings = settings_of(trainer)
            for destination in self._mlflow():
                self._settings |= {} if destination.is_stock else destination.logger.early_settings
        return self._settings

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._mlflow():
            with self._guarded(self):
                self._first_settings(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.continue_checkpoints_run(trainer)

    def continue_checkpoints_run(self, trainer: Trainer) -> None:
        """A fit that resumes with the same settings goes on in the checkpoint's run, and in its folder."""
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        if trainer.state.fn != "fit" or not checkpoint.get(CHECKPOINT_KEY) or self._has_resumed:
            return
        self._has_resumed = True
        savers = resuming.savers_elsewhere(trainer, checkpoint)
        folders: resuming.Folders = {}
        for destination in self._mlflow():
            with self._guarded(self):
                if not destination.is_stock:
                    folders |= self._resume(destination.logger, trainer, checkpoint, savers)
        if savers:  # Every rank must remember the same best scores, or they would wait for each other.
            folders = trainer.strategy.broadcast(folders)
            with self._guarded(self):
                resuming.move_savers(savers, folders, checkpoint)

    def _resume(
        self, logger: BackgroundLogger, trainer: Trainer, checkpoint: dict[str, Any], savers: dict[str, Any]
    ) -> resuming.Folders:
        before = logger.name, logger.version
        if not resuming.continue_or_branch(logger, checkpoint, self._first_settings(trainer), trainer):
            return {}
        for saver in trainer.checkpoint_callbacks:
            logger.upload_at_the_end(saver)  # A fit that was killed left its best one behind.
        return resuming.runs_folders(savers, checkpoint, logger, before)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for destination in self._mlflow():
            if not destination.is_stock:
                destination.run.begin()
        if self.destinations:
            self.on_train_batch_end = self._after_first_batch
            with self._guarded(self):
                self._log_unless_the_users(describe_run(trainer), pl_module)

    def _after_first_batch(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.on_train_batch_end = None
        with self._guarded(self):
            if "batch_size" not in self.params and (size := evident_batch_size(batch, trainer)):
                self._log_unless_the_users({"batch_size": size}, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._flush()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._flush()

    def _flush(self) -> None:
        for destination in self._mlflow():
            if destination.is_stock:  # The trainer finalizes perfkit's own logger.
                destination.run.close()

    def _log_unless_the_users(self, params: Mapping[str, object], pl_module: LightningModule) -> None:
        """Some loggers would overwrite a hyperparameter of the same name."""
        self.log_params({key: value for key, value in params.items() if key not in pl_module.hparams})

    def _mlflow(self) -> list[MLflowDestination]:
        return [
            destination for destination in self.destinations if isinstance(destination, MLflowDestination)
        ]

    @contextlib.contextmanager
    def _guarded(self, logger: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (name := type(logger).__name__) not in self._faults:
                self._faults.add(name)
                cause = short_error(error, getattr(logger, "_tracking_uri", ""))
                message = f"perfkit could not log through {name} ({cause}). Training goes on."
                warnings.warn(message, PerfkitWarning, stacklevel=2)
