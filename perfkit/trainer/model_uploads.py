"""Takes the stock logger's checkpoint uploads in place of an `MlflowClient`, and spools them."""

from __future__ import annotations

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

from perfkit.errors import PerfkitWarning
from perfkit.tracking.keys import digest
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.trouble import short_error
from perfkit.trainer.packages import PACKAGES


class ModelUploads:
    def __init__(self, run: TrackedRun) -> None:
        self._run = run
        self._sources: dict[str, str] = {}  # The checkpoint in each artifact folder.
        self._folder = ""  # of the last checkpoint, whose notes follow it

    def log_artifact(self, run_id: object, local_path: str | Path, artifact_path: str | Path) -> None:
        """Two `ModelCheckpoint`s may each have a file of one name, and each then gets a folder."""
        source, folder = os.path.abspath(local_path), Path(artifact_path)
        if self._sources.setdefault(folder.as_posix(), source) != source:
            folder = folder.parent / f"{Path(source).parent.name}-{digest(source, 8)}" / folder.name
        self._folder = folder.as_posix()
        self._run.log_file(f"{self._folder}/{Path(source).name}", source)

    def log_artifacts(self, run_id: object, local_dir: str, artifact_path: str | Path) -> None:
        for file in Path(local_dir).iterdir():
            self._run.log_file(f"{self._folder}/{file.name}", file)

    def log_the_rest(self, saver: Any, logged: dict[str, float], error: Exception) -> None:
        """The stock logger stops at a checkpoint whose notes it cannot write, as on a full disk."""
        scan = import_module(f"{PACKAGES[0]}.loggers.utilities")._scan_checkpoints
        try:
            for saved_at, path, *_ in scan(saver, logged):
                if os.path.abspath(path) not in self._sources.values() or path in logged:
                    self.log_artifact(None, path, Path(path).stem)
                logged[path] = saved_at
            message = f"Checkpoints are logged without their metadata ({short_error(error)})."
        except Exception as again:
            message = f"A checkpoint was not logged ({short_error(again)})."
        warnings.warn(message, PerfkitWarning, stacklevel=2)
