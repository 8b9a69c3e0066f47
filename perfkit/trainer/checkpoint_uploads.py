"""Spools `ModelCheckpoint`'s files as they are saved, in the layout of Lightning's own logger."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from perfkit.core.warn import WarnOnce, warn_on_error
from perfkit.tracking.keys import digest
from perfkit.tracking.manifests import CHECKPOINTS_PATH, CheckpointManifest, CheckpointScore
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.trouble import short_error

_ARGUMENTS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")
_ARGUMENTS += ("_every_n_train_steps", "_every_n_val_epochs")  # type: ignore[assignment]


def main_saver(savers: Sequence[Any]) -> Any:
    """Returns the `ModelCheckpoint` whose best is the run's: the first with a monitor, else the first."""
    choosing = [saver for saver in savers if hasattr(saver, "best_model_path") and saver.save_top_k != 0]
    return min(choosing, key=lambda saver: saver.monitor is None, default=None)


def _held_by(saver: Any) -> dict[str, Any]:
    """Returns the score of each checkpoint that a saver has."""
    held = {saver.last_model_path: saver.current_score, saver.best_model_path: saver.best_model_score}
    return {os.fspath(path): score for path, score in (held | saver.best_k_models).items() if path}


class CheckpointUploads:
    """A run's checkpoints. Unless `keeps_all`, one that a saver drops from its top k leaves the run too."""

    def __init__(self, run: TrackedRun, prefix: str, keeps_all: bool) -> None:
        self._run, self._prefix, self._keeps_all = run, PurePosixPath(prefix), keeps_all
        self._savers: list[Any] = []
        self._watched: list[Any] = []  # the savers whose files are this run's
        self._sources: dict[PurePosixPath, str] = {}  # The checkpoint in each artifact folder.
        # By each checkpoint's own path:
        self._paths: dict[str, PurePosixPath] = {}  # where the run has it
        self._times: dict[str, int] = {}  # when the file that was spooled was saved
        self._inherited: set[str] = set()  # An earlier fit saved it, so it stays.
        self._removable: set[str] = set()
        self._removed: set[str] = set()
        self._warn_once = WarnOnce()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_savers": [], "_watched": []}

    def begin_fit(self, savers: Sequence[Any]) -> None:
        """A run that is continued also gets what its savers hold, which a killed fit may have left behind."""
        if self._savers:
            return
        self._savers = [saver for saver in savers if hasattr(saver, "best_k_models")]
        self._watched = [] if self._run.identity.is_new else list(self._savers)
        self._inherited = {path for saver in self._savers for path in _held_by(saver)}

    def after_save(self, saver: Any) -> None:
        if hasattr(saver, "best_k_models") and saver not in self._watched:
            self._watched.append(saver)
        self._update()

    def end_stage(self) -> None:
        """Spools what is left, such as a file that was saved in the background."""
        self._update()
        self._savers, self._watched, self._removable = [], [], set()

    def _update(self) -> None:
        with warn_on_error(lambda it: f"A checkpoint was not logged ({short_error(it)}).", self._warn_once):
            held = {path: (saver, it) for saver in self._watched for path, it in _held_by(saver).items()}
            times = {path: os.stat(path).st_mtime_ns for path in held if os.path.exists(path)}
            new = [
                path for path in sorted(times, key=times.__getitem__) if self._times.get(path) != times[path]
            ]
            if not new:
                return
            for path in self._removable - held.keys():
                self._run.withdraw(str(self._paths[path].parent))
                self._removable.remove(path)
                self._removed.add(path)
                del self._times[path]
            for path in new:
                self._spool(path, *held[path])
                self._times[path] = times[path]
            self._run.withdraw(CHECKPOINTS_PATH)
            self._run.log_artifact(CHECKPOINTS_PATH, self._manifest(latest=new[-1]).to_json())

    def _spool(self, path: str, saver: Any, score: Any) -> None:
        source = Path(path).absolute()
        folder = self._prefix / source.stem
        if self._sources.setdefault(folder, str(source)) != str(source):  # Two savers use one file name.
            folder = self._prefix / f"{source.parent.name}-{digest(str(source), 8)}" / source.stem
        self._paths[path] = folder / source.name
        if path in self._times:
            self._run.withdraw(str(folder))
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:  # A sharded one is a folder.
            if file.is_file():
                self._run.log_file((folder / file.relative_to(source.parent)).as_posix(), file)
        metadata = {
            "score": None if score is None else float(score),
            "original_filename": source.name,
            "Checkpoint": {name: getattr(saver, name) for name in _ARGUMENTS if hasattr(saver, name)},
        }
        self._run.log_artifact(str(folder / "metadata.yaml"), yaml.dump(metadata))
        self._removed.discard(path)
        # Without a monitor, a saver that keeps every file remembers only the last.
        if not (self._keeps_all or saver.save_top_k == -1 or path in self._inherited):
            self._removable.add(path)

    def _manifest(self, latest: str) -> CheckpointManifest:
        saver, score = main_saver(self._savers or self._watched), None
        best = self._paths.get(os.fspath(saver.best_model_path)) if saver else None
        if best and saver.monitor and saver.best_model_score is not None:
            value = float(saver.best_model_score)
            value = value if math.isfinite(value) else math.nextafter(value, 0)  # JSON has no infinity.
            score = CheckpointScore(monitor=saver.monitor, mode=saver.mode, value=value)
        return CheckpointManifest(
            kept=[str(self._paths[path]) for path in self._times],
            removed=sorted(str(self._paths[path]) for path in self._removed),
            latest=str(self._paths[latest]),
            best=str(best) if best else None,
            best_score=score,
        )
