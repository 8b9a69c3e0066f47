"""A fit that resumes goes on in its checkpoint's run and folder, or starts a run that names them."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit.errors import PerfkitError
from perfkit.tracking.keys import SOURCE_EXPERIMENT_TAG, SOURCE_RUN_TAG
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.run_folders import CHECKPOINTS
from perfkit.trainer.protocols import memory_policy
from perfkit.trainer.run_settings import Settings, differences

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

CHECKPOINT_KEY = "perfkit_run"
_FORMAT, _VERSION = "perfkit.run", 2
Folders = dict[str, tuple[str, bool]]  # By state key: a folder, and whether it exists on rank 0.


class ResumableLogger(ABC):
    """A logger that can still change to a checkpoint's run as a fit begins: that of `mlflow_logger`."""

    run: TrackedRun
    early_settings: Settings  # of the hyperparameters that were logged before the fit

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def version(self) -> str: ...


def run_state(runs: Sequence[TrackedRun], settings: Settings) -> dict[str, Any]:
    """Returns what a checkpoint holds under `CHECKPOINT_KEY`."""
    named = [run.header.model_dump(include={"experiment", "run_name", "run_key"}) for run in runs]
    return {"format": _FORMAT, "version": _VERSION, "runs": named, "settings": settings}


def continue_or_branch(
    logger: ResumableLogger, checkpoint: Mapping[str, Any], settings: Settings, trainer: Trainer, path: Any
) -> bool:
    """Continues the checkpoint's run and returns True, or tags a new run with its source."""
    run = logger.run
    saved, header = checkpoint[CHECKPOINT_KEY], run.header
    if saved["version"] > _VERSION:
        raise PerfkitError("a newer perfkit wrote it, so a new run begins; upgrade to continue that run")
    # The key goes into an MLflow filter, which cannot escape a quote.
    sources = [it for it in saved["runs"] if re.fullmatch(r"[^\s'\"\\]+", it["run_key"])]
    is_named = any(source["run_key"] in (header.run_key, logger.version) for source in sources)
    if is_named or not sources:
        return is_named
    here = [source for source in sources if source["experiment"] == header.experiment]
    named = [source for source in here if header.run_name in (None, source["run_name"])]
    changed = differences(settings, saved.get("settings"), checkpoint)
    if "settings" not in saved and _budget_differs(checkpoint, trainer):
        changed.append("the budget")
    if named and not changed and not run.identity.settled:
        run.continue_run(named[0]["run_key"], named[0]["run_name"])
        return True
    source = (named or here or sources)[0]
    tags = {SOURCE_RUN_TAG: source["run_key"], SOURCE_EXPERIMENT_TAG: source["experiment"]}
    run.add_tags(tags | {"perfkit.source_checkpoint": path})
    if named and not run.identity.settled:
        rank_zero_info(
            f"This fit differs from its checkpoint in {', '.join(changed[:5])}, so it starts a new MLflow "
            "run. To continue the checkpoint's run, give run_id."
        )
    return False


def _budget_differs(checkpoint: Mapping[str, Any], trainer: Trainer) -> bool:
    """Whether the memory budget differs. It is the only setting that a checkpoint of version 1 holds."""
    saved = checkpoint.get("callbacks", {}).get("ActivationCheckpointing", {}).get("budget")
    policy = memory_policy(trainer)
    return saved is not None and (policy is None or policy.limits.params != saved)


def savers_elsewhere(trainer: Trainer, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `ModelCheckpoint`s, by state key, whose folder is not the one in the checkpoint."""
    states = checkpoint.get("callbacks", {})
    savers: list[Any] = trainer.checkpoint_callbacks
    return {
        saver.state_key: saver
        for saver in savers
        if getattr(saver, "dirpath", None) and states.get(saver.state_key, {}).get("dirpath") != saver.dirpath
    }


def runs_folders(
    savers: Mapping[str, Any],
    checkpoint: Mapping[str, Any],
    logger: ResumableLogger,
    before: tuple[str, str],
) -> Folders:
    """Returns the run's folder for each saver whose default came from the name and version `before`."""
    folders = {}
    for key, saver in savers.items():
        if (default := Path(saver.dirpath)).parts[-3:] != (*before, CHECKPOINTS):
            continue
        saved = Path(checkpoint.get("callbacks", {}).get(key, {}).get("dirpath") or "")
        root, choices = default.parents[2], []
        if len(saved.parts) > 3 and saved.name == CHECKPOINTS and saved.parts[-3] in (before[0], logger.name):
            choices = [root.joinpath(*saved.parts[-3:]), saved]  # The first, where `mlruns/` was moved.
        usable = (folder for folder in choices if os.access(folder, os.W_OK))
        folder = next(usable, root / logger.name / logger.version / CHECKPOINTS)
        folders[key] = str(folder), folder.is_dir()
    return folders


def move_savers(savers: Mapping[str, Any], folders: Folders, checkpoint: Mapping[str, Any]) -> None:
    """Points savers at their new folders, and their states too, or Lightning would drop the best scores."""
    for key, (folder, exists) in folders.items():
        savers[key].dirpath = folder
        state = checkpoint.get("callbacks", {}).get(key, {})
        old = str(state.get("dirpath"))
        if exists and Path(old).parts[-3:] == Path(folder).parts[-3:]:
            state.update(_repointed(state, old, folder))
            savers[key].load_state_dict(state)


def _repointed(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_repointed(key, old, new): _repointed(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value
