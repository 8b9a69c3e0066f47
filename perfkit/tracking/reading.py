"""Runs read back from a store. Names are matched here, so no user's text enters an MLflow filter."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.files import parse_json, read_bytes
from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.plans import Plan
from perfkit.report.runs import SERIES, RunRecord, loss_key
from perfkit.tracking.histories import recent_points
from perfkit.tracking.keys import CHANGED_PREFIX, KeyNames, prefixed
from perfkit.tracking.store import Store, default_settings, find_run, is_usual_run_id, tidy_run_id
from perfkit.tracking.trouble import short_error

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_NOISE_POINTS, _SUMMARY_POINTS = 20, 100
_PLAN_KINDS: dict[str, type[Plan]] = {
    "checkpoint": CheckpointPlan,
    "placement": PlacementPlan,
    "parallel": ParallelPlan,
}
_DOWNLOADS_AT_ONCE = 8
_EXPERIMENTS_A_SEARCH = 100  # Databricks refuses more.


@contextlib.contextmanager
def store_to_read(tracking_uri: str | None) -> Iterator[Store]:
    """Gives the store as `Store.chosen` does, but also allows MLflow's old file store."""
    folder = Store.named(tracking_uri).file_store
    holds_runs = folder is not None and any(folder.glob("*/meta.yaml"))
    with default_settings({"MLFLOW_ALLOW_FILE_STORE": "true"} if holds_runs else {}):
        yield Store.chosen(tracking_uri)


def read_runs(
    store: Store,
    wanted: Sequence[str] = (),
    *,
    experiment: str | None = None,
    baseline: str | None = None,
    metrics: Sequence[str] = (),
) -> list[RunRecord]:
    """The runs `wanted`, by id or name, or else all of the experiment's, oldest first. The baseline leads.

    Some run must have each of `metrics`, whose recent points are read too.
    """
    with store.reading() as client:
        finder = _Finder(client, store, experiment)
        runs = [finder.find(name) for name in wanted] if wanted else finder.runs
        if not runs:
            raise PerfkitError(f"{finder.scope} has no runs. Train with perfkit.mlflow_logger first.")
        if baseline is not None:
            runs = [finder.find(baseline), *runs]
        runs = list({run.info.run_id: run for run in runs}.values())
        metric_keys, param_keys = _as_typed(runs, "metrics", metrics), _as_typed(runs, "params")
        records = list(map(_record, runs, metric_keys, param_keys))
        logged = {key for record in records for key in record.metrics}
        for key in metrics:
            if key not in logged:
                nearest = _nearest(key, logged, "They logged none.")
                raise PerfkitError(f"None of these runs has the metric {key!r}. {nearest}")
        noisy = {*metrics, loss_key(record.metrics for record in records) or ""}
        names = {name for keys in metric_keys for name, key in keys.items() if key in noisy}
        unfinished = [run for run, record in zip(runs, records, strict=True) if not record.has_summary]
        noise = recent_points(client, runs, names, _NOISE_POINTS)
        steps = recent_points(client, unfinished, SERIES.values(), _SUMMARY_POINTS)
        return [
            dataclasses.replace(
                record,
                recent={keys[name]: it for name, it in (noise[record.run_id] | steps[record.run_id]).items()},
                plans=plans,
            )
            for record, keys, plans in zip(records, metric_keys, _plans_of_each(runs, store), strict=True)
        ]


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
        ids = [experiment.experiment_id for experiment in _all_pages(client.search_experiments)]
        for only in ("metrics.`time/step_ms` >= 0", ""):
            newest = [
                run.info
                for some in _in_groups(ids)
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
            for kind in _PLAN_KINDS:
                if (path := f"plans/{kind}.json") not in present:
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    content = read_bytes(files.download_artifacts(path, folder))
                try:
                    plans[kind] = _PLAN_KINDS[kind].from_data(parse_json(content, path), path)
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


class _Finder:
    """Finds runs by id or name. It lists them only where it must, as a team's server has a great many."""

    def __init__(self, client: MlflowClient, store: Store, experiment: str | None) -> None:
        self._client, self._chosen = client, None
        self.scope = f"The store {store}"
        if experiment is not None:
            known = self._experiments
            self._chosen = known.get(experiment) or known.get(experiment.strip()) or experiment.strip()
            if self._chosen not in known.values():
                raise PerfkitError(
                    f"{self.scope} has no experiment {experiment!r}. {_nearest(experiment, known)}"
                )
            self.scope = f"The experiment {experiment!r}"

    @functools.cached_property
    def _experiments(self) -> dict[str, str]:
        return {found.name: found.experiment_id for found in _all_pages(self._client.search_experiments)}

    @functools.cached_property
    def runs(self) -> list[Run]:
        ids = [self._chosen] if self._chosen else list(self._experiments.values())
        searches = (functools.partial(self._client.search_runs, some) for some in _in_groups(ids))
        runs = [run for search in searches for run in _all_pages(search)]
        return sorted(runs, key=lambda run: run.info.start_time or 0)

    def find(self, wanted: str) -> Run:
        as_id = tidy_run_id(wanted)
        if is_usual_run_id(as_id) and (run := find_run(self._client, as_id)):
            return run
        start = as_id.lower()
        matches = (
            [run for run in self.runs if run.info.run_id == as_id]
            or [run for run in self.runs if run.info.run_name == wanted]
            or [run for run in self.runs if run.info.run_name == wanted.strip()]
            or [run for run in self.runs if len(start) >= 8 and run.info.run_id.lower().startswith(start)]
        )
        if not matches and as_id and (run := find_run(self._client, as_id)):  # in another experiment
            return run
        if not matches:
            names = {run.info.run_name or run.info.run_id for run in self.runs}
            raise PerfkitError(f"{self.scope} has no run {wanted!r}. {_nearest(wanted, names)}")
        if len(matches) > 1:
            ids = ", ".join(run.info.run_id for run in matches[::-1][:5])
            raise PerfkitError(
                f"{self.scope} has {len(matches)} runs named {wanted!r}. "
                f"Narrow it with --experiment, or give an id (newest first): {ids}."
            )
        return matches[0]


def _in_groups(experiment_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(experiment_ids), _EXPERIMENTS_A_SEARCH):
        yield experiment_ids[start : start + _EXPERIMENTS_A_SEARCH]


def _all_pages(search: Callable[..., Any]) -> list[Any]:
    page = search()
    found = list(page)
    while page.token:
        page = search(page_token=page.token)
        found += page
    return found


def _nearest(name: str, known: Iterable[str], otherwise: str = "Check the tracking URI.") -> str:
    nearest = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0)
    return f"The nearest: {', '.join(map(repr, nearest))}." if nearest else otherwise
