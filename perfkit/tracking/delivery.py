"""Sends a spool to its store. Any call may fail, and repeating it does no harm."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Callable
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils import validation as limits
from mlflow.utils.git_utils import get_git_commit

from perfkit.errors import PerfkitError
from perfkit.tracking import spool as records
from perfkit.tracking.spool import Spool
from perfkit.tracking.store import MOVABLE_TAG, brief

KEY_TAG = "perfkit.run_key"
# MLflow's parameters cannot change, so a later value goes in a tag with this prefix.
CHANGED_PREFIX = "perfkit.changed."


class Delivery:
    def __init__(self, spool: Spool, report: Callable[[str, Any], None]) -> None:
        self.spool, self.header, self.store = spool, spool.read_header(), spool.store()
        self._report = report
        self._offset = spool.delivered()
        self._client: MlflowClient | None = None
        self._run: Run | None = None
        self._params: dict[str, str] = {}
        self._created_run = False

    @property
    def client(self) -> MlflowClient:
        if self._client is None:
            self._client = self.store.client()
        return self._client

    def send_some(self) -> bool:
        """Sends the next piece, and says whether there was one."""
        try:
            if self._run is None:
                self._open_run()
            if self._send_records():
                return True
            for folder in self.spool.artifacts()[:1]:
                self.client.log_artifacts(self._run_id, str(folder))
                shutil.rmtree(folder)
                return True
        except Exception:
            self._run = None  # It may have been deleted, or the server replaced.
            raise
        return False

    def end_abandoned_run(self) -> None:
        """Ends a run that this spool began and that nothing ended."""
        began, ended, closed, last_ms = self._created_run, False, False, self.header.created_ms
        offset = 0
        while (chunk := self.spool.read(offset))[0]:
            lines, offset = chunk
            for line in lines[-1:] + [line for line in lines if not line.startswith(b'["metrics"')]:
                with contextlib.suppress(ValueError, TypeError):
                    kind, ms, *rest = json.loads(line)
                    last_ms, closed = max(last_ms, ms), closed or kind == records.CLOSED
                    if kind == records.STATUS:
                        began, ended, closed = True, rest != ["RUNNING"], False
        if began and not ended and self.client.get_run(self._run_id).info.status == "RUNNING":
            self._set_status("FINISHED" if closed else "KILLED", last_ms)

    @property
    def _run_id(self) -> str:
        assert self._run
        return str(self._run.info.run_id)

    def _open_run(self) -> None:
        header = self.header
        if header.must_exist:
            run = self._active_run(header.run_key)
            if run is None:
                raise PerfkitError(f"it has no run {header.run_key}, or that run was deleted")
        else:
            # A spawned trainer and its parent may both be looking for the run.
            lock = self.spool.folder.parent / f"{header.run_key}.lock"
            with FileLock(lock):
                run = self._find_or_create_run()
            lock.unlink(missing_ok=True)
        tags = {key: value for key, value in self._tags().items() if key not in run.data.tags}
        if header.must_exist:
            tags = self._tags()
        for key, value in tags.items():
            self.client.set_tag(run.info.run_id, key, value)
        self._run, self._params = run, dict(run.data.params)
        self._report("run", [run.info.run_id, run.info.experiment_id])

    def _tags(self) -> dict[str, str]:
        return {clean_key(k): _clean_text(v, limits.MAX_TAG_VAL_LENGTH) for k, v in self.header.tags.items()}

    def _active_run(self, run_id: str) -> Run | None:
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _find_or_create_run(self) -> Run:
        header = self.header
        experiment_id = self._experiment_id()
        found = self.client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{header.run_key}'")
        if run := found[-1] if found else self._active_run(header.run_key):
            return run
        tags = self._tags() | {KEY_TAG: header.run_key}
        if commit := get_git_commit(tags.get("mlflow.source.name", "")):
            tags.setdefault("mlflow.source.git.commit", commit)
        if header.run_name:
            tags["mlflow.runName"] = _clean_text(header.run_name, limits.MAX_ENTITY_KEY_LENGTH)
        self._created_run = True
        return self.client.create_run(experiment_id, header.created_ms, tags)

    def _experiment_id(self) -> str:
        wanted, root = self.header.experiment, self.store.artifact_root
        name = wanted
        for number in itertools.count(2):
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    self.client.create_experiment(name, root, {MOVABLE_TAG: "true"} if root else None)
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                        raise
                experiment = self.client.get_experiment_by_name(name)
            assert experiment
            if experiment.lifecycle_stage == "active":
                break
            name = f"{wanted} ({number})"
        if name != wanted:
            self._report(
                "notice",
                f"The MLflow experiment {wanted!r} was deleted, and MLflow keeps its name taken, so this "
                f"run goes to {name!r}. `mlflow gc` frees the name.",
            )
        assert experiment
        return str(experiment.experiment_id)

    def _send_records(self) -> bool:
        assert self._run
        lines, offset = self.spool.read(self._offset)
        metrics: list[Metric] = []
        params: list[dict[str, str]] = []
        statuses: list[tuple[str, int]] = []
        for line in lines:
            try:
                kind, ms, *rest = json.loads(line)
                if kind == records.SYSTEM:  # Its step is the run's age in seconds, so a resume repeats none.
                    kind, rest = records.METRICS, [max(0, ms - self._run.info.start_time) // 1000, *rest]
                if kind == records.METRICS:
                    metrics += [Metric(clean_key(k), float(v), ms, rest[0]) for k, v in rest[1].items()]
                elif kind == records.PARAMS:
                    params.append(dict(rest[0]))
                elif kind == records.STATUS:
                    statuses.append((rest[0], ms))
            except (ValueError, TypeError, LookupError, AttributeError):
                self._report("notice", f"A damaged line of {self.spool.folder} was skipped.")
        for group in params:
            self._send_params(group)
        self._send("metrics", metrics)
        for status, ms in statuses[-1:]:
            self._set_status(status, ms)
        self._offset = offset
        if lines:
            with contextlib.suppress(PerfkitError):  # On a full disk, a later sync merely repeats some.
                self.spool.mark_delivered(offset)
        return bool(lines)

    def _send_params(self, given: dict[str, str]) -> None:
        params = {clean_key(k): _clean_text(v, limits.MAX_PARAM_VAL_LENGTH) for k, v in given.items()}
        new = {key: value for key, value in params.items() if key not in self._params}
        changed = {key: value for key, value in params.items() if self._params.get(key, value) != value}
        self._send("params", [Param(key, value) for key, value in new.items()])
        self._send("tags", [RunTag(clean_key(CHANGED_PREFIX + key), value) for key, value in changed.items()])
        self._params |= new

    def _send(self, kind: str, items: list[Any]) -> None:
        """One bad item makes MLflow drop its whole batch, so a refused batch is halved."""
        if not items:
            return
        try:
            self.client.log_batch(self._run_id, **{kind: items}, synchronous=True)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" or not self._active_run(self._run_id):
                raise
            if len(items) == 1:
                self._report("notice", f"MLflow refused {items[0].key!r}: {brief(error)}")
            else:
                self._send(kind, items[: len(items) // 2])
                self._send(kind, items[len(items) // 2 :])

    def _set_status(self, status: str, ms: int) -> None:
        info = self.client.get_run(self._run_id).info
        if (info.end_time or 0) > ms:  # A late delivery, and the run has been resumed and ended since.
            return
        if status != "RUNNING":
            self.client.set_terminated(self._run_id, status, ms)
        elif info.status != "RUNNING":
            self.client.update_run(self._run_id, status)


def clean_key(key: str) -> str:
    """The nearest key that MLflow accepts."""
    parts = re.sub(r"[^/\w.\- :]", "_", key)[: limits.MAX_ENTITY_KEY_LENGTH].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[: limits.MAX_ENTITY_KEY_LENGTH]


def _clean_text(text: str, length: int) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")[:length]
