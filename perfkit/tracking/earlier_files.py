"""Keeps the artifact that an upload would replace, as `earlier/plans/checkpoint.1.json` and so on."""

from __future__ import annotations

import filecmp
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from mlflow.entities import Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from perfkit.tracking.keys import EARLIER_FOLDER, earlier_name


class EarlierFiles:
    """Copies a run's artifacts to `earlier/` before an upload replaces them."""

    def __init__(self, run: Run, is_new: bool) -> None:
        """`is_new`: the run holds only what is uploaded from now on."""
        self._uri, self._is_new = run.info.artifact_uri, is_new
        self._uploaded: set[PurePosixPath] = set()

    def note_upload(self, paths: Iterable[PurePosixPath]) -> None:
        self._uploaded.update(paths)

    def keep(self, path: PurePosixPath, replacement: Path) -> None:
        """Copies what the run holds at `path`, if that differs from the replacement."""
        if self._is_checkpoints_own(path) if path in self._uploaded else self._is_new:
            return
        files = get_artifact_repository(self._uri)

        def listed(folder: PurePosixPath) -> set[str]:
            found = files.list_artifacts(str(folder) if folder.parts else None)
            return {PurePosixPath(file.path).name for file in found if not file.is_dir}

        if path.name not in listed(path.parent):
            return
        with tempfile.TemporaryDirectory() as folder:
            old = Path(files.download_artifacts(str(path), folder))
            if not filecmp.cmp(old, replacement, shallow=False):
                target = EARLIER_FOLDER / path.parent
                name = earlier_name(path, listed(target))
                files.log_artifact(str(old.rename(old.with_name(name))), str(target))

    def _is_checkpoints_own(self, path: PurePosixPath) -> bool:
        """Whether it is a checkpoint or its metadata, which the same fit is meant to replace."""
        is_shard = any(folder.suffix == ".ckpt" for folder in path.parents)
        return is_shard or path.parent / f"{path.parent.name}.ckpt" in self._uploaded
