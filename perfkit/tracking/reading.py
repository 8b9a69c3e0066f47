"""Runs read back from a store. Names are matched here, so no user's text enters an MLflow filter."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from perfkit.errors import PerfkitError
from perfkit.report.comparison import RunRecord
from perfkit.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run


def read_runs(
    store: Store, wanted: Sequence[str] = (), *, experiment: str | None = None, baseline: str | None = None
) -> list[RunRecord]:
    """The runs `wanted`, by id or name, or else all of the experiment's, oldest first. The baseline leads."""
    with store.reading() as client:
        finder = _Finder(client, store, experiment)
        runs = [finder.find(name) for name in wanted] if wanted else finder.runs
        if not runs:
            raise PerfkitError(f"{finder.scope} has no runs. Train with perfkit.mlflow_logger first.")
        if baseline is not None:
            runs = [finder.find(baseline), *runs]
        return [
            RunRecord(run_id, run.info.run_name or run_id, run.info.status, run.data.params, run.data.metrics)
            for run_id, run in {run.info.run_id: run for run in runs}.items()
        ]


def latest_experiment_id(store: Store) -> str | None:
    """The experiment of the newest run."""
    with store.reading() as client:
        ids = [experiment.experiment_id for experiment in _all_pages(client.search_experiments)]
        newest = (
            client.search_runs(ids, max_results=1, order_by=["attributes.start_time DESC"]) if ids else []
        )
        return str(newest[0].info.experiment_id) if newest else None


class _Finder:
    def __init__(self, client: MlflowClient, store: Store, experiment: str | None) -> None:
        self._client = client
        known = {found.name: found.experiment_id for found in _all_pages(client.search_experiments)}
        self._experiment_ids = list(known.values())
        self.scope = f"The store {store}"
        if experiment is not None:
            chosen = known.get(experiment) or known.get(experiment.strip()) or experiment.strip()
            if chosen not in self._experiment_ids:
                raise PerfkitError(
                    f"{self.scope} has no experiment {experiment!r}. {_nearest(experiment, known)}"
                )
            self._experiment_ids, self.scope = [chosen], f"The experiment {experiment!r}"

    @functools.cached_property
    def runs(self) -> list[Run]:
        if not self._experiment_ids:
            return []
        search = functools.partial(self._client.search_runs, self._experiment_ids)
        return sorted(_all_pages(search), key=lambda run: run.info.start_time or 0)

    def find(self, wanted: str) -> Run:
        from mlflow.exceptions import MlflowException

        as_id = wanted.strip().lower()
        if re.fullmatch(r"[0-9a-f]{32}", as_id):
            try:
                return self._client.get_run(as_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        matches = (
            [run for run in self.runs if run.info.run_name == wanted]
            or [run for run in self.runs if run.info.run_name == wanted.strip()]
            or [run for run in self.runs if len(as_id) >= 8 and run.info.run_id.startswith(as_id)]
        )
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


def _all_pages(search: Callable[..., Any]) -> list[Any]:
    page = search()
    found = list(page)
    while page.token:
        page = search(page_token=page.token)
        found += page
    return found


def _nearest(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0)
    return f"The nearest: {', '.join(map(repr, nearest))}." if nearest else "Check the tracking URI."
