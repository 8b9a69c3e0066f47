"""How perfkit's callbacks and strategies log, whatever loggers the trainer has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.core.warn import WarnOnce, warn_on_error
from perfkit.formats.files import write_atomically
from perfkit.patches import Patches
from perfkit.tracking.keys import EARLIER_FOLDER, earlier_name
from perfkit.tracking.run import Point, TrackedRun
from perfkit.tracking.spool import now_ms
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import short_error
from perfkit.tracking.values import artifact_path, as_bytes
from perfkit.trainer import run_resuming as resuming
from perfkit.trainer.batches import evident_batch_size
from perfkit.trainer.packages import Callback
from perfkit.trainer.run_checkpoints import STOCK_LOGGERS, accept_run_uri
from perfkit.trainer.run_params import describe_run, installed_packages
from perfkit.trainer.run_resuming import CHECKPOINT_KEY, ResumableLogger
from perfkit.trainer.run_settings import Settings, settings_of

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class MLflowDestination:
    """An MLflow logger, perfkit's or a stock one. Both are written to through a spool."""

    keeps_artifacts = True

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.is_stock = not isinstance(logger, ResumableLogger)
        if self.is_stock:
            store, experiment = Store.at(logger._tracking_uri), logger._experiment_name
            self.run = TrackedRun(experiment, run_name=logger._run_name, store=store, run_id=logger.run_id)
        else:
            self.run = logger.run
        self.log_points = self.run.log_points
        self.log_params = self.run.log_params
        self.log_artifact = self.run.log_artifact


class OtherDestination:
    """Any logger but MLflow's. Artifacts go in its folder, if it has one on this machine."""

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
            file, data = self._folder / artifact_path(path), as_bytes(content)
            if file.is_file() and (old := file.read_bytes()) != data:
                folder = (self._folder / EARLIER_FOLDER / artifact_path(path)).parent
                write_atomically(folder / earlier_name(file, {it.name for it in folder.glob("*")}), old)
            write_atomically(file, data)


class LightCallback(Callback):
    """A callback without the hooks around backward and the optimizer.

    Lightning spends microseconds on each hook of each callback, but skips a hook that is None.
    """

    on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]


class RunLog(LightCallback):
    """Logs to each of a trainer's loggers. It acts on rank 0 only, never waits for MLflow and never raises.

    `RunLog(trainer)` returns the trainer's one instance. Call it in `setup`, and nothing at the end: the
    first call adds the instance to the trainer's callbacks. There it begins, describes and resumes the run,
    and flushes it when the trainer ends, also by an exception or a signal. It stays after `fit`, so that
    a checkpoint saved later also names the run.

    Attributes:
        params: The parameters that perfkit has logged with this trainer.
        pictures: The latest SVG logged at each path.
    """

    on_train_batch_start: Any = None
    on_train_batch_end: Any = None  # Set for the first batch only.

    def __new__(cls, trainer: Any = None) -> RunLog:
        callbacks = trainer.callbacks if trainer else ()  # Unpickling passes no trainer.
        return next((it for it in callbacks if isinstance(it, cls)), None) or super().__new__(cls)

    def __init__(self, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(callback is self for callback in callbacks):
            self.params: dict[str, str] = {}
            self.pictures: dict[str, str] = {}
            self._destinations: list[MLflowDestination | OtherDestination] = []
            self._warn_once = WarnOnce()
            self._settings: Settings = {}  # as the fit began
            self._has_resumed = self._is_first_stage = False
            self._patches = Patches()
            callbacks.append(self)
        self._connect(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_patches": Patches()}

    # What features call.

    @property
    def keeps_artifacts(self) -> bool:
        """False where an artifact would go nowhere, so that drawing it can be skipped."""
        return any(destination.keeps_artifacts for destination in self._destinations)

    @property
    def run_name(self) -> str | None:
        return next((destination.run.header.run_name for destination in self._mlflow()), None)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_points([(now_ms(), step or 0, metrics)])

    def log_points(self, points: Sequence[Point]) -> None:
        """Logs many steps' metrics at once, each with the time at which it was measured."""
        for destination in self._destinations:
            with self._logging_through(destination.logger):
                destination.log_points(points)

    def log_params(self, params: Mapping[str, object]) -> None:
        """Logs parameters. MLflow keeps the first value; a later one is the tag `perfkit.changed.<key>`."""
        self.params |= {key: str(value) for key, value in params.items()}
        for destination in self._destinations:
            with self._logging_through(destination.logger):
                destination.log_params(params)

    def log_artifact(self, path: str, content: str | bytes) -> None:
        """Logs a file at a path such as "plans/a.json". What was there moves to `earlier/`."""
        if path.endswith(".svg") and self._destinations:
            self.pictures[path] = as_bytes(content).decode(errors="replace")
        for destination in self._destinations:
            with self._logging_through(destination.logger):
                destination.log_artifact(path, content)

    # What Lightning calls.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._connect(trainer)
        self._has_resumed = False
        self._is_first_stage = any(not it.run.identity.settled for it in self._mlflow())
        if stage == "fit":
            self._settings = {}
        self._patches.undo()
        accept_run_uri(trainer, self._patches)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if runs := [destination.run for destination in self._mlflow()]:
            with self._trying_to("name the run in the checkpoint"):
                checkpoint[CHECKPOINT_KEY] = resuming.run_state(runs, self._first_settings(trainer))

    def _first_settings(self, trainer: Trainer) -> Settings:
        if not self._settings:
            self._settings = settings_of(trainer)
            for destination in self._mlflow():
                self._settings |= {} if destination.is_stock else destination.logger.early_settings
        return self._settings

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._mlflow():
            with self._trying_to("record the fit's settings"):
                self._first_settings(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.continue_checkpoints_run(trainer)

    def continue_checkpoints_run(self, trainer: Trainer) -> None:
        """Moves a resumed fit to its checkpoint's run and folder, if its settings are the same."""
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        if trainer.state.fn != "fit" or not checkpoint.get(CHECKPOINT_KEY) or self._has_resumed:
            return
        self._has_resumed = True
        savers = resuming.savers_elsewhere(trainer, checkpoint)
        folders: resuming.Folders = {}
        for destination in self._mlflow():
            with self._trying_to("continue the checkpoint's run"):
                if not destination.is_stock:
                    folders |= self._resume(destination.logger, trainer, checkpoint, savers)
        if savers:  # Every rank must remember the same best scores, or they would wait for each other.
            folders = trainer.strategy.broadcast(folders)
            with self._trying_to("continue in the checkpoint's folder"):
                resuming.move_savers(savers, folders, checkpoint)

    def _resume(
        self, logger: ResumableLogger, trainer: Trainer, checkpoint: dict[str, Any], savers: dict[str, Any]
    ) -> resuming.Folders:
        before = logger.name, logger.version
        settings = self._first_settings(trainer)
        if not resuming.continue_or_branch(logger, checkpoint, settings, trainer, trainer.ckpt_path):
            return {}
        return resuming.runs_folders(savers, checkpoint, logger, before)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in self._own_loggers():
            with self._logging_through(logger):
                logger.begin_fit(trainer)
        if self._destinations:
            self.on_train_batch_end = self._after_first_batch
            self._describe(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_first_stage and trainer.state.fn != "fit":
            self._describe(trainer)

    on_validation_start = on_predict_start = on_test_start

    def _describe(self, trainer: Trainer) -> None:
        with self._trying_to("log the run's parameters"):
            self._log_unless_the_users(describe_run(trainer), trainer)
            for destination in self._mlflow():
                destination.log_artifact("requirements.txt", installed_packages())

    def _after_first_batch(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.on_train_batch_end = None
        with self._trying_to("log the batch size"):
            if "batch_size" not in self.params and (size := evident_batch_size(batch, trainer)):
                self._log_unless_the_users({"batch_size": size}, trainer)
        with self._trying_to("keep an example for the model's signature"):
            for logger in self._own_loggers():
                logger.see_batch(batch, trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in self._own_loggers():
            logger.end_fit(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._flush()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._flush()

    def _flush(self) -> None:
        self._patches.undo()
        for destination in self._mlflow():
            if destination.is_stock:  # The trainer finalizes perfkit's own logger.
                destination.run.close()

    def _log_unless_the_users(self, params: Mapping[str, object], trainer: Any) -> None:
        """Leaves out the keys of the user's hyperparameters, which some loggers would overwrite."""
        users = {*trainer.lightning_module.hparams, *getattr(trainer.datamodule, "hparams", ())}
        users.update(*(logger.users_params for logger in self._own_loggers()))
        self.log_params({key: value for key, value in params.items() if key not in users})

    def _connect(self, trainer: Trainer) -> None:
        known = {id(destination.logger): destination for destination in self._destinations}
        self._destinations = []
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if type(logger).__name__ != "DummyLogger":
                kind = MLflowDestination if isinstance(logger, STOCK_LOGGERS) else OtherDestination
                with self._logging_through(logger):
                    self._destinations.append(known.get(id(logger)) or kind(logger))

    def _mlflow(self) -> list[MLflowDestination]:
        return [it for it in self._destinations if isinstance(it, MLflowDestination)]

    def _own_loggers(self) -> list[Any]:
        return [destination.logger for destination in self._mlflow() if not destination.is_stock]

    def _logging_through(self, logger: object) -> AbstractContextManager[None]:
        return self._trying_to(f"log through {type(logger).__name__}", getattr(logger, "_tracking_uri", ""))

    def _trying_to(self, job: str, uri: str = "") -> AbstractContextManager[None]:
        """Turns an error into a warning, once for each job."""
        return warn_on_error(
            lambda error: f"perfkit could not {job} ({short_error(error, uri)}). Training goes on.",
            lambda message: self._warn_once(message, job),
        )
