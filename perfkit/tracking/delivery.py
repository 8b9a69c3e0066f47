"""Sends a spool to its store. Any call may fail, and repeating it does no harm."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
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
from perfkit.tracking.store import MOVABLE_TAG, Store, find_run
from perfkit.tracking.trouble import Refusal, Trouble, brief, diagnose, http_status

KEY_TAG = "perfkit.run_key"
# MLflow's parameters cannot change, so a later value goes in a tag with this prefix.
CHANGED_PREFIX = "perfkit.changed."


class Delivery:
    def __init__(
        self,
        spool: Spool,
        store: Store,
        report: Callable[[str, Any], None],
        uploading: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`uploading(size)` surrounds each upload."""
        self.spool, self.header, self.store = spool, spool.read_header(), store
        self._report, self._uploading = report, uploading
        self._refused: dict[Path, Trouble] = {}  # Artifacts, which must not hold up the rest.
        self._takes_colons = True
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

    @property
    def refusal(self) -> Trouble | None:
        """Why an artifact stays in the spool, if one does."""
        return next(iter(self._refused.values()), None)

    def try_refused_again(self) -> None:
        self._refused.clear()

    def send_some(self) -> bool:
        """Sends the next piece, and says whether there was one."""
        try:
            if self._run is None:
                self._open_run()
            if self._send_records():
                return True
            if folder := next((it for it in self.spool.artifacts() if it not in self._refused), None):
                self._upload(folder)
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

    def _upload(self, folder: Path) -> None:
        files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
        try:
            with self._uploading(sum((folder / file).stat().st_size for file in files)):
                self.client.log_artifacts(self._run_id, str(folder))
        except Exception as error:
            cause, remedy = diagnose(error, self.store.uri)
            if not remedy:
                raise
            self._refused[folder] = Trouble(f"{', '.join(map(Path.as_posix, files))}: {cause}", remedy)
            return
        # An earlier version of the same file must not replace this one later.
        outdated = [earlier for earlier in self._refused if any((earlier / file).is_file() for file in files)]
        for done in (*outdated, folder):
            self._refused.pop(done, None)
            shutil.rmtree(done)

    def _open_run(self) -> None:
        header = self.header
        if header.must_exist:
            run = self._active_run(header.run_key)
            if run is None:
                raise Refusal(
                    f"it has no run {header.run_key} that this user may read, or that run was deleted",
                    "Check the id, restore the run, or ask the server's admin for the permission.",
                )
        else:
            # A spawned trainer and its parent may both be looking for the run.
            lock = self.spool.folder.parent / f"{hashlib.sha256(header.run_key.encode()).hexdigest()}.lock"
            try:
                with FileLock(lock):
                    run = self._find_or_create_run()
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
        self._run, self._params = run, dict(run.data.params)
        tags = self._tags().items()
        self._send("tags", [RunTag(k, v) for k, v in tags if header.must_exist or k not in run.data.tags])
        self._report("run", [run.info.run_id, run.info.experiment_id])

    def _tags(self) -> dict[str, str]:
        return {clean_key(k): _clean_text(v, limits.MAX_TAG_VAL_LENGTH) for k, v in self.header.tags.items()}

    def _active_run(self, run_id: str) -> Run | None:
        run = find_run(self.client, run_id)
        return run if run and run.info.lifecycle_stage == "active" else None

    def _find_or_create_run(self) -> Run:
        header = self.header
        with self._naming_the_experiment():
            experiment_id = self._experiment_id()
        found = self.client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{header.run_key}'")
        # The key from a checkpoint may be the id of a run that perfkit did not create.
        if run := found[-1] if found else self._active_run(header.run_key):
            return run
        # A refused tag would cost the whole run here. Those with colons follow, in `_open_run`.
        tags = {key: value for key, value in self._tags().items() if ":" not in key}
        tags[KEY_TAG] = header.run_key
        if commit := get_git_commit(tags.get("mlflow.source.name", "")):
            tags.setdefault("mlflow.source.git.commit", commit)
        if header.run_name:
            tags["mlflow.runName"] = _clean_text(header.run_name, limits.MAX_ENTITY_KEY_LENGTH)
        self._created_run = True
        with self._naming_the_experiment():
            return self.client.create_run(experiment_id, header.created_ms, tags)

    @contextlib.contextmanager
    def _naming_the_experiment(self) -> Iterator[None]:
        try:
            yield
        except MlflowException as error:
            name, cause = self.header.experiment, brief(error, self.store.uri)
            elsewhere = "or choose another with `perfkit sync --experiment NAME`."
            if http_status(error) == 403:
                remedy = f"This user may not log to the experiment {name!r}. Ask the admin, {elsewhere}"
            elif error.error_code == "INVALID_PARAMETER_VALUE" and self.store.scheme == "databricks":
                remedy = f"On Databricks, name an experiment by its path, as in /Shared/{name}, {elsewhere}"
            else:
                raise
            raise Refusal(cause, remedy) from None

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
        for key in params.keys() - self._params.keys():
            if not self._takes_colons and (stored := key.replace(":", "_")) in self._params:
                self._params[key] = self._params[stored]
        new = {key: value for key, value in params.items() if key not in self._params}
        changed = {key: value for key, value in params.items() if self._params.get(key, value) != value}
        self._send("params", [Param(key, value) for key, value in new.items()])
        self._send("tags", [RunTag(clean_key(CHANGED_PREFIX + key), value) for key, value in changed.items()])
        self._params |= new

    def _send(self, kind: str, items: list[Any]) -> None:
        """One bad item makes MLflow drop its whole batch, so a refused batch is halved."""
        if not items:
            return
        error = self._log_batch(kind, items if self._takes_colons else list(map(_without_colons, items)))
        if error is None or (len(items) == 1 and _is_duplicate(error)):
            return
        if len(items) > 1:
            self._send(kind, items[: len(items) // 2])
            self._send(kind, items[len(items) // 2 :])
        elif self._is_refused_for_its_colons(kind, items[0]):
            self._takes_colons = False
            self._report("notice", "This MLflow store refuses `:` in a key, so it becomes `_`.")
            if kind == "params":
                self._send_params({items[0].key: items[0].value})
            else:
                self._send(kind, items)
        else:
            self._report("notice", f"MLflow refused {items[0].key!r}: {brief(error, self.store.uri)}")

    def _is_refused_for_its_colons(self, kind: str, item: Any) -> bool:
        if not self._takes_colons or ":" not in item.key:
            return False
        plain = _without_colons(item)
        return (kind == "params" and plain.key in self._params) or self._log_batch(kind, [plain]) is None

    def _log_batch(self, kind: str, items: list[Any]) -> MlflowException | None:
        """Gives the error if the store refuses an item, and raises any other."""
        try:
            self.client.log_batch(self._run_id, **{kind: items}, synchronous=True)
        except MlflowException as error:
            if kind == "metrics" and _is_duplicate(error):
                return error
            if error.error_code != "INVALID_PARAMETER_VALUE" or not self._active_run(self._run_id):
                raise
            return error
        return None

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


def _without_colons(item: Any) -> Any:
    key = item.key.replace(":", "_")
    if isinstance(item, Metric):
        return Metric(key, item.value, item.timestamp, item.step)
    return type(item)(key, item.value)


def _is_duplicate(error: MlflowException) -> bool:
    """Older stores do not recognise a NaN that is sent again, and fail on their table's key."""
    pattern = r"UNIQUE constraint failed: metrics\.|(Duplicate entry|duplicate key).*INSERT INTO metrics "
    return re.search(pattern, str(error), re.DOTALL) is not None


def _clean_text(text: str, length: int) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")[:length]
