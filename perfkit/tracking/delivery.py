"""Sends a spool to its store. Any call may fail, and repeating it does no harm."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils import validation as limits
from mlflow.utils.git_utils import get_git_commit

from perfkit.errors import PerfkitError
from perfkit.formats.files import parse_json
from perfkit.tracking import keys
from perfkit.tracking import spool as records
from perfkit.tracking.batches import BatchSender, Item, active_run, clean_text
from perfkit.tracking.checkpoint_marks import CheckpointMarks
from perfkit.tracking.earlier_files import EarlierFiles
from perfkit.tracking.identity import ORIGIN_TAGS
from perfkit.tracking.keys import KEY_TAG, SOURCE_EXPERIMENT_TAG, SOURCE_RUN_TAG
from perfkit.tracking.manifests import CHECKPOINTS_PATH, MODEL_PATH, CheckpointManifest
from perfkit.tracking.run_folders import note_key
from perfkit.tracking.spool import Spool, parse_record
from perfkit.tracking.status import STATUS_TAG, RunStatus
from perfkit.tracking.store import MOVABLE_TAG, Store, find_run
from perfkit.tracking.trouble import PermanentError, Trouble, diagnose, http_status, short_error

_INT64 = range(-(2**63), 2**63)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOENT)  # The last is for a temporary folder.


class Delivery:
    """Sends one spool to its store, piece by piece, after finding or creating the run."""

    def __init__(
        self,
        spool: Spool,
        store: Store,
        report: Callable[[str, Any], None],
        uploading: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        *,
        live: bool = False,
    ) -> None:
        """`uploading(size)` surrounds each upload. `live`: the process that logs is still there."""
        self.spool, self.header, self.store = spool, spool.read_header(), store
        self._report, self._uploading = report, uploading
        self._refused: dict[Path, Trouble] = {}  # Artifacts, which must not hold up the rest.
        self._sent: set[Path] = set()  # They stay in a spool that is no longer writable.
        self._status = RunStatus(spool, self.header, live)
        self._offset = spool.delivered()
        self._client: MlflowClient | None = None
        self._run: Run | None = None
        self._last_run: Run | None = None  # As last opened, for when it is deleted for good.
        self._created_id: str | None = None
        self._tagged_id: str | None = None

    @property
    def client(self) -> MlflowClient:
        if self._client is None:
            self._client = self.store.client()
        return self._client

    @property
    def refusal(self) -> Trouble | None:
        """Why an artifact stays in the spool, if one does."""
        return next((trouble for folder, trouble in self._refused.items() if folder.exists()), None)

    @property
    def artifact_uri(self) -> str:
        assert self._run
        return str(self._run.info.artifact_uri)

    def try_refused_again(self) -> None:
        self._refused.clear()

    def send_some(self) -> bool:
        """Sends the next piece, and returns whether there was one."""
        try:
            if self._run is None:
                self._open_run()
            if self.send_records():
                return True
            done = self._refused.keys() | self._sent
            if folder := next((it for it in self.spool.artifacts() if it not in done), None):
                self._upload(folder)
                return True
        except Exception:
            self._run = None  # It may have been deleted, or the server replaced.
            raise
        return False

    def end_abandoned_run(self) -> None:
        """Ends a run that this spool began and that nothing ended."""
        self._status.end_abandoned(self.client, self._run_id)

    @property
    def _run_id(self) -> str:
        assert self._run
        return str(self._run.info.run_id)

    def _upload(self, folder: Path) -> None:
        files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
        try:
            with self._uploading(sum((folder / file).stat().st_size for file in files)):
                if not any(self.carry_out(file.as_posix(), folder / file) for file in files):
                    for file in files:
                        self._keep_earlier(PurePosixPath(file.as_posix()), folder / file)
                    self.client.log_artifacts(self._run_id, str(folder))
                    self._earlier.note_upload(PurePosixPath(file.as_posix()) for file in files)
        except Exception as error:
            if not folder.exists():  # It was withdrawn.
                return
            cause, remedy = diagnose(error, self.store.uri)
            if not remedy:
                raise
            self._refused[folder] = Trouble(f"{', '.join(map(Path.as_posix, files))}: {cause}", remedy)
            return
        # An earlier version of the same file must not replace this one later.
        replacing = [file for file in files if file.as_posix() != MODEL_PATH]
        outdated = [it for it in self._refused if any((it / file).is_file() for file in replacing)]
        for done in (*outdated, folder):
            self._refused.pop(done, None)
            self._sent.add(done)
            shutil.rmtree(done, ignore_errors=True)

    def carry_out(self, path: str, content: bytes | Path) -> bool:
        """Does what a manifest says. Returns False for an ordinary artifact."""
        if path == CHECKPOINTS_PATH:
            data = content if isinstance(content, bytes) else content.read_bytes()
            self._marks.apply(CheckpointManifest.from_data(parse_json(data, path), path))
        elif path == MODEL_PATH:
            from perfkit.tracking.logged_models import send_model  # It loads more of MLflow.

            archive = io.BytesIO(content) if isinstance(content, bytes) else content
            scratch = self.spool.folder if os.access(self.spool.folder, os.W_OK) else None
            send_model(self.client, self._run_id, archive, scratch)
        return path in (CHECKPOINTS_PATH, MODEL_PATH)

    def _keep_earlier(self, path: PurePosixPath, replacement: Path) -> None:
        try:
            self._earlier.keep(path, replacement)
        except Exception as error:
            cause, remedy = diagnose(error, self.store.uri)
            if not remedy and getattr(error, "errno", None) not in _NO_ROOM:
                raise
            self._notice(f"{path} replaces any earlier version, which could not be copied first ({cause}).")

    def _notice(self, text: str) -> None:
        self._report("notice", text)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Locks the run against this machine's other writers, such as a spawned rank's or a loader's."""
        path = self.spool.folder.parent / f"{keys.digest(self.header.run_key, 64)}.lock"
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # A full disk must not stop the delivery.
                held.callback(_remove, path)
                held.enter_context(FileLock(path))
            yield

    def _open_run(self) -> None:
        header, deleted = self.header, None
        if header.must_exist:
            run = active_run(self.client, header.run_key)
            if run is None:
                raise PermanentError(
                    f"it has no run {header.run_key} that this user may read, or that run was deleted",
                    "Check the id, restore the run, or ask the server's admin for the permission.",
                )
        else:
            with self._alone():
                run, deleted = self._find_or_create_run()
        run_id = run.info.run_id
        if self._last_run is None or self._last_run.info.run_id != run_id:
            self._earlier = EarlierFiles(run, is_new=run_id == self._created_id)
            self._marks = CheckpointMarks(self.client, run, self._notice)
        self._batches = BatchSender(self.client, run, self._notice, self._alone)
        if deleted:
            self._succeed(deleted, run)
        if self._tagged_id != run_id:
            self._batches.send_tags(self._new_tags(run))
        self._run = self._last_run = run
        self._tagged_id = run_id
        self._report("run", [run_id, run.info.experiment_id])

    def _new_tags(self, run: Run) -> dict[str, str]:
        tags = dict(self.header.tags)
        if (source := self._source_id(tags)) == run.info.run_id:
            tags = {key: value for key, value in tags.items() if not key.startswith(keys.SOURCE_PREFIX)}
        elif source:
            tags[SOURCE_RUN_TAG] = source
        # These say how the run began, so a later fit leaves them.
        first = () if self.header.must_exist else run.data.tags.keys() & set(ORIGIN_TAGS)
        return {key: it for key, it in tags.items() if key not in first and run.data.tags.get(key) != it}

    def _succeed(self, deleted: Run, run: Run) -> None:
        """Gives a new run the parameters and tags of the deleted one, and all that the spool holds."""
        held = {*run.data.tags, STATUS_TAG}
        self._batches.keep_params(deleted.data.params)
        self._batches.keep_tags({k: v for k, v in deleted.data.tags.items() if k not in held})
        self._notice(
            f"The MLflow run {deleted.info.run_id} was deleted, so logging goes on in the new run "
            f"{run.info.run_id}, with its parameters. Restoring the deleted run shows its artifacts."
        )

    def _runs_of(self, key: str, experiment_id: str) -> list[Run]:
        """Returns the runs with that key, newest first. The key may also be a run's id."""
        found = self.client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", ViewType.ALL)
        if any(run.info.lifecycle_stage == "active" for run in found):
            return list(found)
        return [*found, *filter(None, [find_run(self.client, key)])]

    def _find_or_create_run(self) -> tuple[Run, Run | None]:
        """Returns the run, and the deleted one whose place it takes, if any."""
        header = self.header
        with self._naming_the_experiment():
            experiment_id = self._experiment_id()
        found = self._runs_of(header.run_key, experiment_id)
        active = [run for run in found if run.info.lifecycle_stage == "active"]
        gone = [run for run in (*found, self._last_run) if run and run not in active]
        deleted = max(gone, key=lambda run: len(run.data.params), default=None)
        if active:
            is_half_made = active[-1].info.run_id == self._created_id != self._tagged_id
            return active[-1], deleted if is_half_made else None
        # A refused tag would cost the whole run here. The others follow, in `_open_run`.
        tags = {
            key: clean_text(value, limits.MAX_TAG_VAL_LENGTH)
            for key, value in header.tags.items()
            if keys.clean_key(key, colons=False) == key != SOURCE_RUN_TAG
        }
        tags |= {KEY_TAG: header.run_key, keys.FORMAT_TAG: keys.FORMAT} | self._status.opening_tags()
        if commit := get_git_commit(tags.get("mlflow.source.name", "")):
            tags.setdefault("mlflow.source.git.commit", commit)
        if header.run_name:
            tags["mlflow.runName"] = clean_text(header.run_name, limits.MAX_ENTITY_KEY_LENGTH)
        if self._offset:
            self._mark_delivered(0)
        with self._naming_the_experiment():
            run = self.client.create_run(experiment_id, header.created_ms, tags)
        self._created_id = run.info.run_id
        note_key(self.spool.folder.parent, run.info.run_id, header.run_key)
        return run, deleted

    def _source_id(self, tags: dict[str, str]) -> str | None:
        """Returns the id of the run that this one resumed from, of which a checkpoint has only the key."""
        if SOURCE_RUN_TAG in tags and SOURCE_EXPERIMENT_TAG in tags:
            with contextlib.suppress(MlflowException):
                source = self.client.get_experiment_by_name(tags[SOURCE_EXPERIMENT_TAG])
                for run in self._runs_of(tags[SOURCE_RUN_TAG], source.experiment_id) if source else ():
                    return str(run.info.run_id)
        return None

    @contextlib.contextmanager
    def _naming_the_experiment(self) -> Iterator[None]:
        try:
            yield
        except MlflowException as error:
            name, cause = self.header.experiment, short_error(error, self.store.uri)
            elsewhere = "or choose another with `perfkit sync --experiment NAME`."
            if http_status(error) == 403:
                remedy = f"This user may not log to the experiment {name!r}. Ask the admin, {elsewhere}"
            elif error.error_code == "INVALID_PARAMETER_VALUE" and self.store.scheme == "databricks":
                remedy = f"On Databricks, name an experiment by its path, as in /Shared/{name}, {elsewhere}"
            else:
                raise
            raise PermanentError(cause, remedy) from None

    def _experiment_id(self) -> str:
        wanted, location = self.header.experiment, self.header.artifact_location
        root = location or self.store.artifact_root
        tags = {MOVABLE_TAG: "true"} if root and not location else None
        name = wanted
        for number in itertools.count(2):
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                try:
                    self.client.create_experiment(name, root, tags)
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                        raise
                experiment = self.client.get_experiment_by_name(name)
            assert experiment
            if experiment.lifecycle_stage == "active":
                break
            name = f"{wanted} ({number})"
        if name != wanted:
            self._notice(
                f"The MLflow experiment {wanted!r} was deleted, and MLflow keeps its name taken, so this "
                f"run goes to {name!r}. `mlflow gc` frees the name.",
            )
        assert experiment
        if location and not experiment.artifact_location.endswith(
            location.removeprefix("file://").rstrip("/")
        ):
            self._notice(
                f"The MLflow experiment {name!r} already keeps its artifacts elsewhere, so artifact_location "
                "has no effect. To use it, name a new experiment."
            )
        return str(experiment.experiment_id)

    def send_records(self) -> bool:
        """Sends the next records to the open run, and returns whether there were any."""
        assert self._run
        if self._offset > self.spool.size() >= 0:  # It was cut short, and may have grown since.
            self._offset = 0
        lines, offset = self.spool.read(self._offset)
        metrics: list[Item] = []
        texts: list[tuple[str, dict[str, str]]] = []
        statuses: list[tuple[str, int]] = []
        for line in lines:
            try:
                kind, ms, *rest = parse_record(line)
                if kind == records.SYSTEM:  # Its step is the run's age in seconds, so a resume repeats none.
                    kind, rest = records.METRICS, [max(0, ms - self._run.info.start_time) // 1000, *rest]
                if kind == records.METRICS:
                    metrics += self._points(int(ms), int(rest[0]), rest[1])
                elif kind in (records.PARAMS, records.TAGS):
                    texts.append((kind, {key: str(value) for key, value in rest[0].items()}))
                elif kind == records.STATUS:
                    statuses.append((rest[0], int(ms)))
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
                self._notice(f"A damaged line of {self.spool.folder} was skipped.")
        for kind, group in texts:
            self._batches.send_params(group) if kind == records.PARAMS else self._batches.send_tags(group)
        self._batches.send_metrics(metrics)
        for status, ms in statuses[-1:]:
            self._status.update(self.client, self._run_id, status, ms)
        if lines:
            self._mark_delivered(offset)
        return bool(lines)

    def _points(self, ms: int, step: int, values: dict[str, float]) -> list[Item]:
        if ms in _INT64 and step in _INT64:
            return [(key, float(value), ms, step) for key, value in values.items()]
        named = ", ".join(map(repr, values))
        self._notice(f"Points of {named} are not logged: MLflow takes steps below 2**63. Use a larger unit.")
        return []

    def _mark_delivered(self, offset: int) -> None:
        self._offset = offset
        with contextlib.suppress(PerfkitError):  # On a full disk, a later sync merely repeats some.
            self.spool.mark_delivered(offset)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
