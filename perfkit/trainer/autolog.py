"""Has MLflow's autologging use the logger's run.

Autologging opens its run before any of Lightning's hooks. Only its own event logger hears of a fit earlier.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Container
from typing import Any

from perfkit.core.warn import warn, warn_on_error
from perfkit.patches import Patches
from perfkit.tracking.environment import share_with_mlflow
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store
from perfkit.tracking.trouble import short_error
from perfkit.trainer.packages import lightning_classes
from perfkit.trainer.run_checkpoints import local_checkpoint
from perfkit.trainer.run_resuming import CHECKPOINT_KEY, ResumableLogger, continue_or_branch
from perfkit.trainer.run_settings import settings_of

_FIT_ARGUMENTS = ("self", "model", "train_dataloaders", "val_dataloaders", "datamodule", "ckpt_path")


def listen_to_autolog() -> None:
    """Does nothing unless the user has imported MLflow, which takes seconds."""
    if events := sys.modules.get("mlflow.utils.autologging_utils.events"):
        kind: Any = type(events.AutologgingEventLogger.get_logger())
        _listen(kind)


@functools.cache
def _listen(event_logger: type) -> None:
    Patches().wrap(event_logger, "log_patch_function_start", _before_autolog)


def _before_autolog(original: Any, *event: Any) -> None:
    original(*event)
    *_, name, args, kwargs = event
    if name == "fit" and args and "Trainer" in lightning_classes(args[0]):
        trainer, given = args[0], dict(zip(_FIT_ARGUMENTS, args, strict=False)) | kwargs
        logger = next((it for it in trainer.loggers if isinstance(it, ResumableLogger)), None)
        if logger and trainer.is_global_zero and not sys.modules["mlflow"].active_run():
            with warn_on_error(lambda error: f"Autologging has a run of its own ({short_error(error)})."):
                _hand_over_run(logger, trainer, given)


def _hand_over_run(logger: Any, trainer: Any, given: dict[str, Any]) -> None:
    store = Store(logger.run.header.tracking_uri)
    share_with_mlflow(store.uri)
    if not (theirs := Store.at(sys.modules["mlflow"].get_tracking_uri())).is_same_as(store):
        warn(f"Autologging has a run of its own, in {theirs}. To share one, give MLflow the logger's store.")
        return
    if not logger.run.identity.settled and (path := _checkpoint_path(trainer, given.get("ckpt_path"))):
        with local_checkpoint(path, trainer) as local:
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(local)
        if checkpoint.get(CHECKPOINT_KEY):
            loaders = given.get("train_dataloaders")
            data = loaders if "LightningDataModule" in lightning_classes(loaders) else given.get("datamodule")
            settings = settings_of(trainer, given["model"], data) | logger.early_settings
            continue_or_branch(logger, checkpoint, settings, trainer, path)
    run_id, experiment_id = logger.run.ids()
    if sys.modules["mlflow.tracking.fluent"]._active_experiment_id not in (None, experiment_id):
        warn("Autologging has a run of its own. To share one, give the logger mlflow.set_experiment's name.")
        return
    os.environ["MLFLOW_RUN_ID"] = run_id  # `mlflow.start_run` takes it, and removes it.


def _checkpoint_path(trainer: Any, given: Any) -> Any:
    if given != "last":
        return given
    savers = [saver for saver in trainer.checkpoint_callbacks if hasattr(saver, "_find_last_checkpoints")]
    found = [path for saver in savers for path in saver._find_last_checkpoints(trainer)]
    return max(found, key=os.path.getmtime, default=None)


def align_metrics(trainer: Any, logged_keys: Container[str], patches: Patches) -> None:
    """Keeps autologging, which counts in epochs, from adding its points to those that count in steps."""

    def log(original: Any, trainer: Any, step: int, items: list[tuple[str, Any]]) -> None:
        step = max(trainer.global_step - 1, 0) // max(len(trainer.optimizers), 1)
        original(trainer, step, [item for item in items if item[0] not in logged_keys])

    for part in trainer.callbacks:
        if type(part).__name__ == "__MlflowPLCallback":
            patches.wrap(part, "_log_metrics", log)


def is_shared(run: TrackedRun) -> bool:
    """Whether it is MLflow's active run, to which autologging logs."""
    active = fluent.active_run() if (fluent := sys.modules.get("mlflow.tracking.fluent")) else None
    return active is not None and active.info.run_id in (run.known_id, run.header.run_key)


def end_as_killed(run: TrackedRun) -> None:
    """Ends a run that autologging has opened. MLflow would end it as finished when the process exits."""
    if is_shared(run) and "mlflow.autologging" in (mlflow := sys.modules["mlflow"]).active_run().data.tags:
        with warn_on_error(lambda error: f"Autologging's run was not ended ({short_error(error)})."):
            mlflow.end_run("KILLED")
