"""Runs read back from stores, as the figures and plans that a comparison needs."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from perfkit.errors import PerfkitError
from perfkit.formats.files import parse_json, read_bytes
from perfkit.formats.plans import PLAN_KINDS, Plan
from perfkit.report.runs import SERIES, RunRecord, loss_key
from perfkit.tracking.finding import StoredRun, all_pages, in_groups, nearest
from perfkit.tracking.histories import recent_points
from perfkit.tracking.keys import CHANGED_PREFIX, KeyNames, prefixed
from perfkit.tracking.store import Store, default_settings
from perfkit.tracking.trouble import short_error

if TYPE_CHECKING:
    from mlflow.entities import Run

Uri = str | os.PathLike[str]
_NOISE_POINTS, _SUMMARY_POINTS = 20, 100
_DOWNLOADS_AT_ONCE = 8
_DATABASE = "mlflow.db"


@contextlib.contextmanager
def stores_to_read(tracking_uris: Sequence[Uri]) -> Iterator[list[Store]]:
    """Gives stores as `Store.chosen` does, but also those below a folder, and MLflow's old file stores."""
    uris = [found for uri in tracking_uris or [""] for found in _stores_at(Store.named(uri))]
    is_old = any(_holds_runs(Store(uri).file_store) for uri in uris)
    with default_settings({"MLFLOW_ALLOW_FILE_STORE": "true"} if is_old else {}):
        yield list(dict.fromkeys(map(Store.chosen, uris)))


def _holds_runs(folder: Path | None) -> bool:
    return folder is not None and any(folder.glob("*/meta.yaml"))


def _stores_at(named: Store) -> list[str]:
    """The URI itself, unless it is the path or the pattern of databases, or of folders that hold some."""
    if (path := named.file_store) is None:
        return [named.uri]
    found = []
    for match in [path] if path.exists() else map(Path, sorted(glob.glob(str(path)))):
        if _holds_runs(match):
            found.append(str(match))
        else:
            databases = [match] if match.suffix == ".db" else sorted(match.rglob(_DATABASE))
            found += [f"sqlite:///{database}" for database in databases]
    return found or [named.uri]


def read_runs(found: Sequence[StoredRun], metrics: Sequence[str] = ()) -> list[RunRecord]:
    """Returns each run's record. Some run must have each of `metrics`, whose recent points are read too."""
    runs = [it.run for it in found]
    metric_keys, param_keys = _as_typed(runs, "metrics", metrics), _as_typed(runs, "params")
    records = list(map(_record, runs, metric_keys, param_keys))
    logged = {key for record in records for key in record.metrics}
    for key in metrics:
        if key not in logged:
            hint = nearest(key, logged, "They logged none.")
            raise PerfkitError(f"None of these runs has the metric {key!r}. {hint}")
    noisy = {*metrics, loss_key(record.metrics for record in records) or ""}
    names = {name for keys in metric_keys for name, key in keys.items() if key in noisy}
    for store in dict.fromkeys(it.store for it in found):
        own = {at: it.run for at, it in enumerate(found) if it.store == store}
        unfinished = [run for at, run in own.items() if not records[at].has_summary]
        with store.reading() as client:
            noise = recent_points(client, list(own.values()), names, _NOISE_POINTS)
            steps = recent_points(client, unfinished, SERIES.values(), _SUMMARY_POINTS)
            for at, plans in zip(own, _plans_of_each(list(own.values()), store), strict=True):
                points = noise[records[at].run_id] | steps[records[at].run_id]
                recent = {metric_keys[at][name]: it for name, it in points.items()}
                records[at] = dataclasses.replace(records[at], recent=recent, plans=plans)
    return records


def _as_typed(runs: Sequence[Run], kind: str, wanted: Sequence[str] = ()) -> list[dict[str, str]]:
    """For each run, the key of each name in the store. A name that is `wanted` itself stays as it is."""
    names = [KeyNames(run, kind) for run in runs]
    typed = [key for own in names for key in own.typed.values()]
    as_shown = set(wanted) - set(typed)
    return [
        {
            name: name if name in as_shown and key not in wanted else key
            for name, key in own.as_typed([*typed, *wanted]).items()
        }
        for own in names
    ]


def latest_experiment_id(store: Store) -> str | None:
    """The experiment of the newest run that StepProfiler timed, or else of the newest run."""
    with store.reading() as client:
        ids = [experiment.experiment_id for experiment in all_pages(client.search_experiments)]
        for only in ("metrics.`time/step_ms` >= 0", ""):
            newest = [
                run.info
                for some in in_groups(ids)
                for run in client.search_runs(
                    some, only, max_results=1, order_by=["attributes.start_time DESC"]
                )
            ]
            if newest:
                return str(max(newest, key=lambda info: info.start_time or 0).experiment_id)
        return None


def _record(run: Run, metric_keys: dict[str, str], param_keys: dict[str, str]) -> RunRecord:
    info, data = run.info, run.data
    status = info.status if info.lifecycle_stage == "active" else "DELETED"
    params = {
        param_keys[name]: data.tags.get(prefixed(CHANGED_PREFIX, name), first)
        for name, first in data.params.items()
    }
    metrics = {metric_keys[name]: value for name, value in data.metrics.items()}
    return RunRecord(info.run_id, info.run_name or info.run_id, status, params, metrics)


def _plans_of_each(runs: Sequence[Run], store: Store) -> list[dict[str, Plan | str]]:
    """Returns each run's plans by kind. One that cannot be read is a text that says why."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    def plans_of(run: Run) -> dict[str, Plan | str]:
        plans: dict[str, Plan | str] = {}
        try:
            files = get_artifact_repository(run.info.artifact_uri)
            present = {file.path for file in files.list_artifacts("plans")}
            for kind, plan_class in PLAN_KINDS.items():
                if (path := f"plans/{kind}.json") not in present:
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    content = read_bytes(files.download_artifacts(path, folder))
                try:
                    plans[kind] = plan_class.from_data(parse_json(content, path), path)
                except PerfkitError as error:
                    plans[kind] = str(error).rstrip(".")
        except Exception as error:
            return {"": f"the plans cannot be read ({short_error(error, store.uri)})"}
        return plans

    with (
        default_settings({"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}),
        ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
    ):
        return list(pool.map(plans_of, runs))
