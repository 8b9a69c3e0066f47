"""Finds runs in one or more stores. Names are matched here, so no name enters an MLflow filter."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from perfkit.errors import PerfkitError
from perfkit.tracking.store import Store, find_run, is_usual_run_id, tidy_run_id
from perfkit.tracking.trouble import http_status, short_error

if TYPE_CHECKING:
    from mlflow.entities import Run

PARENT_TAG = "mlflow.parentRunId"
_EXPERIMENTS_A_SEARCH = 100  # Databricks refuses more.
_SIGNS_OF_TRAINING = ("time/step_ms", "summary/step_ms", "epoch")


class StoredRun(NamedTuple):
    """A run, and the store that holds it."""

    store: Store
    run: Run


class RunFinder:
    """Finds runs by id or name. It lists them only where it must, as a team's server has a great many.

    Attributes:
        notes: A line for each name that several runs share.
    """

    def __init__(self, stores: Sequence[Store], experiment: str | None = None) -> None:
        self._stores, self._experiment = stores, experiment
        self.notes: list[str] = []
        self._scope = f"The store {stores[0]}" if len(stores) == 1 else f"The set of {len(stores)} stores"
        if experiment is not None:
            if not any(self._experiment_ids.values()):
                known = {name for own in self._experiments.values() for name in own}
                raise PerfkitError(
                    f"{self._scope} has no experiment {experiment!r}. {nearest(experiment, known)}"
                )
            self._scope = f"The experiment {experiment!r}"

    def choose(
        self, wanted: Sequence[str], parent: str | None = None, filter_string: str | None = None
    ) -> list[StoredRun]:
        """The runs `wanted`, or else all, oldest first. They must be below `parent`, and pass the filter."""
        among, scope = None, self._scope
        if parent is not None:
            among, scope = self._below(self.find(parent)), f"The run {parent!r}"
            if not among:
                raise PerfkitError(
                    f"{scope} has no child runs. Name a run that others were nested in, as by "
                    "mlflow.start_run(nested=True)."
                )
        if filter_string is not None:
            passing = self._search(filter_string)
            ids = {it.run.info.run_id for it in passing}
            among = passing if among is None else [it for it in among if it.run.info.run_id in ids]
            if not among:
                raise PerfkitError(f"{scope} has no run that passes the filter {filter_string!r}. Widen it.")
        if wanted:
            return [self.find(name, among) for name in wanted]
        if not (found := among or self._all):
            raise PerfkitError(f"{scope} has no runs. Train with perfkit.mlflow_logger first.")
        return found

    def find(self, wanted: str, among: list[StoredRun] | None = None, *, or_any: bool = False) -> StoredRun:
        """The run of that id, or the newest of that name. With `or_any`, it need not be in `among`."""
        as_id, is_free = tidy_run_id(wanted), among is None or or_any
        if is_free and is_usual_run_id(as_id) and (found := self._by_id(as_id)):
            return found
        runs = self._all if among is None else among
        start = as_id.lower()
        named = [it for it in runs if it.run.info.run_name == wanted]
        named = named or [it for it in runs if it.run.info.run_name == wanted.strip()]
        if exact := [it for it in runs if it.run.info.run_id == as_id]:
            return exact[0]
        if len(named) > 1:
            newest = named[-1].run.info.run_id
            self.notes.append(f"{len(named)} runs are named {wanted.strip()}. This is the newest, {newest}.")
        if named:
            return named[-1]
        begun = [it for it in runs if len(start) >= 8 and it.run.info.run_id.lower().startswith(start)]
        if len(begun) > 1:
            raise PerfkitError(f"The ids of {len(begun)} runs begin with {as_id!r}. Give more of the id.")
        if begun:
            return begun[0]
        if among is not None and or_any:
            return self.find(wanted)
        if is_free and as_id and (found := self._by_id(as_id)):  # in another experiment
            return found
        names = {it.run.info.run_name or it.run.info.run_id for it in runs}
        scope = self._scope if among is None else "The selection by parent or filter"
        raise PerfkitError(f"{scope} has no run {wanted!r}. {nearest(wanted, names)}")

    @functools.cached_property
    def _experiments(self) -> dict[Store, dict[str, str]]:
        experiments = {}
        for store in self._stores:
            with store.reading() as client:
                experiments[store] = {
                    it.name: it.experiment_id for it in all_pages(client.search_experiments)
                }
        return experiments

    @functools.cached_property
    def _experiment_ids(self) -> dict[Store, list[str]]:
        def chosen(known: dict[str, str]) -> list[str]:
            if (name := self._experiment) is None:
                return list(known.values())
            found = known.get(name) or known.get(name.strip()) or name.strip()
            return [found] if found in known.values() else []

        return {store: chosen(known) for store, known in self._experiments.items()}

    @functools.cached_property
    def _all(self) -> list[StoredRun]:
        return self._search("")

    def _by_id(self, run_id: str) -> StoredRun | None:
        for store in self._stores:
            with store.reading() as client:
                if run := find_run(client, run_id):
                    return StoredRun(store, run)
        return None

    def _search(self, filter_string: str) -> list[StoredRun]:
        found = []
        for store, ids in self._experiment_ids.items():
            with store.reading() as client:
                try:
                    for some in in_groups(ids):
                        search = functools.partial(client.search_runs, some, filter_string)
                        found += [StoredRun(store, run) for run in all_pages(search)]
                except Exception as error:
                    if not filter_string or http_status(error) != 400:
                        raise
                    raise PerfkitError(
                        f"MLflow refuses the filter {filter_string!r} ({short_error(error, store.uri)}). "
                        "Give one such as \"params.precision = 'bf16-mixed' and metrics.val_acc > 0.9\"."
                    ) from None
        return _oldest_first(found)

    def _below(self, parent: StoredRun) -> list[StoredRun]:
        """A run's children, and those of each child that only groups others, as a trial does its folds."""
        found: dict[str, StoredRun] = {}
        groups = [parent]
        while groups:
            for child in self._search(f"tags.`{PARENT_TAG}` = '{groups.pop().run.info.run_id}'"):
                if child.run.info.run_id not in (*found, parent.run.info.run_id):
                    found[child.run.info.run_id] = child
                    if not any(key in child.run.data.metrics for key in _SIGNS_OF_TRAINING):
                        groups.append(child)
        return _oldest_first(found.values())


def _oldest_first(runs: Iterable[StoredRun]) -> list[StoredRun]:
    return sorted(runs, key=lambda it: it.run.info.start_time or 0)


def in_groups(experiment_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(experiment_ids), _EXPERIMENTS_A_SEARCH):
        yield experiment_ids[start : start + _EXPERIMENTS_A_SEARCH]


def all_pages(search: Callable[..., Any]) -> list[Any]:
    page = search()
    found = list(page)
    while page.token:
        page = search(page_token=page.token)
        found += page
    return found


def nearest(name: str, known: Iterable[str], otherwise: str = "Check the tracking URI.") -> str:
    found = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0)
    return f"The nearest: {', '.join(map(repr, found))}." if found else otherwise
