"""Marks one of a run's checkpoints best and one latest, and removes those that have left the top k."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable
from posixpath import dirname

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from perfkit.tracking.keys import BEST_SCORE_TAG, CHECKPOINT_TAGS
from perfkit.tracking.manifests import CheckpointManifest, CheckpointScore
from perfkit.tracking.trouble import diagnose


class CheckpointMarks:
    """Keeps a run's tags and each checkpoint's `aliases.txt` in line with the manifests."""

    def __init__(self, client: MlflowClient, run: Run, notice: Callable[[str], None]) -> None:
        self._client, self._run, self._notice = client, run, notice
        self._written: dict[str, list[str]] = {}  # the aliases in each folder

    def apply(self, manifest: CheckpointManifest) -> None:
        run_id = self._run.info.run_id
        tags = self._client.get_run(run_id).data.tags
        before = {alias: tags[tag] for alias, tag in CHECKPOINT_TAGS.items() if tag in tags}
        wanted = {"latest": manifest.latest}
        if manifest.best and not (
            before.get("best") not in (manifest.best, *manifest.kept, *manifest.removed)
            and _is_better(tags.get(BEST_SCORE_TAG, ""), manifest.best_score)
        ):
            wanted["best"] = manifest.best
        arrived = self._present(wanted.values())
        new = {alias: path for alias, path in wanted.items() if path in arrived}
        marks = before | new
        # The old holders come first, so that no moment has two.
        folders = dict.fromkeys(map(dirname, [*before.values(), *manifest.kept]))
        present = self._present([*folders, *map(dirname, manifest.removed)])
        for folder in filter(present.__contains__, folders):
            aliases = [alias for alias in CHECKPOINT_TAGS if dirname(marks.get(alias, "")) == folder]
            if self._written.get(folder) != aliases:
                self._client.log_text(run_id, str(aliases), f"{folder}/aliases.txt")
                self._written[folder] = aliases
        changed = {CHECKPOINT_TAGS[alias]: path for alias, path in new.items()}
        if "best" in new and ((score := manifest.best_score) or BEST_SCORE_TAG in tags):
            changed[BEST_SCORE_TAG] = f"{score.monitor}={score.value!r}" if score else ""
        self._client.log_batch(run_id, tags=[RunTag(*tag) for tag in changed.items()], synchronous=True)
        if "latest" in new:  # While newer ones are refused, the run keeps the older.
            for path in manifest.removed:
                if dirname(path) in present and path not in marks.values():
                    self._remove(dirname(path))

    def _present(self, paths: Iterable[str]) -> set[str]:
        files = get_artifact_repository(self._run.info.artifact_uri)
        return {it.path for folder in set(map(dirname, paths)) for it in files.list_artifacts(folder or None)}

    def _remove(self, folder: str) -> None:
        self._written.pop(folder, None)
        try:
            get_artifact_repository(self._run.info.artifact_uri).delete_artifacts(folder)
        except Exception as error:  # Some stores cannot delete, and some users may not.
            cause = diagnose(error, self._client.tracking_uri).cause.replace(folder, "…")
            self._notice(f"Checkpoints that left the top k stay in the run: one was not removed ({cause}).")


def _is_better(tag: str, score: CheckpointScore | None) -> bool:
    """Whether an earlier fit's best beats this one's. Lightning forgets it on resuming in another folder."""
    monitor, _, value = tag.rpartition("=")
    with contextlib.suppress(ValueError):
        if score and score.monitor == monitor:
            return bool((operator.lt if score.mode == "min" else operator.gt)(float(value), score.value))
    return False
