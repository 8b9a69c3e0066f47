"""`perfkit.compare`: chooses runs and their baseline, from one store or several."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perfkit.comparison.comparison import Comparison
from perfkit.errors import PerfkitError
from perfkit.report.runs import RunRecord
from perfkit.tracking.finding import PARENT_TAG, RunFinder, StoredRun
from perfkit.tracking.reading import Uri, read_runs, stores_to_read
from perfkit.tracking.store import Store

_MOST_NAMED = 3


def compare(
    runs: str | Iterable[str] = (),
    *,
    experiment: str | None = None,
    parent: str | None = None,
    filter: str | None = None,
    baseline: str | None = None,
    sort: str | None = None,
    metrics: str | Iterable[str] = (),
    tracking_uri: Uri | Iterable[Uri] | None = None,
) -> Comparison:
    """Compares runs with a baseline, as `perfkit compare` does. The result shows itself in a notebook.

    Args:
        runs: Ids or names. A name that several runs share means the newest. With none, all the runs that
            the other arguments select are compared.
        experiment: Only this experiment's runs.
        parent: Only the runs nested in this one, such as a sweep's trials.
        filter: Only the runs that pass this MLflow filter, such as `"metrics.val_acc > 0.9"`.
        baseline: The run to divide by. By default the first that has steps.
        sort: A figure such as `"step_ms"`, a metric or a parameter, perhaps followed by `DESC`.
        metrics: Further metrics, to compare by their last values.
        tracking_uri: One or more stores, or folders that hold stores.
    """
    with comparing(
        runs,
        experiment=experiment,
        parent=parent,
        filter_string=filter,
        baseline=baseline,
        sort=sort,
        metrics=metrics,
        tracking_uri=tracking_uri,
    ) as (comparison, _):
        return comparison


@contextlib.contextmanager
def comparing(
    runs: str | Iterable[str] | None = None,
    *,
    experiment: str | None = None,
    parent: str | None = None,
    filter_string: str | None = None,
    baseline: str | None = None,
    sort: str | None = None,
    metrics: str | Iterable[str] | None = None,
    tracking_uri: Uri | Iterable[Uri] | None = None,
) -> Iterator[tuple[Comparison, StoredRun]]:
    """Gives the comparison and its last run, whose store stays open to log the page to."""
    wanted, uris = _texts("runs", runs), _texts("tracking_uri", tracking_uri)
    keys = [key.strip() for key in _texts("metrics", metrics)]
    options = {"experiment": experiment, "parent": parent, "filter": filter_string}
    for name, value in (options | {"baseline": baseline, "sort": sort}).items():
        if value is not None and not isinstance(value, str):
            raise PerfkitError(f"{name}={value!r:.60} is not text. Give one string.")
    # All that a folder holds is worth comparing, but not all that a team's server does.
    are_local = bool(uris) and all(it.file_store or it.database for it in map(Store.named, uris))
    if not (wanted or are_local or any(value is not None for value in options.values())):
        raise PerfkitError(
            "No runs were named. Give their ids or names, or choose them with --experiment NAME, "
            "--parent RUN or --filter TEXT."
        )
    with stores_to_read(uris) as stores:
        finder = RunFinder(stores, experiment)
        found = finder.choose(wanted, parent, filter_string)
        if baseline is not None:
            is_narrowed = not wanted and (parent is not None or filter_string is not None)
            found = [finder.find(baseline, found if is_narrowed else None, or_any=True), *found]
        by_id = {it.run.info.run_id: it for it in found}
        records, notes = read_runs(list(by_id.values()), keys), list(dict.fromkeys(finder.notes))
        if baseline is not None:
            _check_baseline(records, keys)
        if not wanted:
            parents = {it.run.data.tags.get(PARENT_TAG) for it in found}
            records = _without_parents(records, parents - {baseline and records[0].run_id}, notes)
        if baseline is None:
            records = _baseline_first(records, notes, are_named=bool(wanted))
        if len(stores) > 1:
            names = _short_names(stores)
            records = [
                dataclasses.replace(run, params={"store": names[by_id[run.run_id].store], **run.params})
                for run in records
            ]
        yield Comparison(records, keys, sort=sort, notes=notes), by_id[records[-1].run_id]


def _texts(name: str, given: Any) -> list[str]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    items = [] if given is None else [given] if is_one else list(given)
    for item in items:
        if not isinstance(item, str | os.PathLike):
            example = ", such as logger.run_id" if name == "runs" else ""
            raise PerfkitError(f"{name} holds {item!r:.60}, which is not text. Give strings{example}.")
    return [str(item) for item in items]


def _check_baseline(records: Sequence[RunRecord], metrics: Sequence[str]) -> None:
    given, trained = records[0], [run for run in records if run.has_steps]
    if trained and not given.has_steps and not any(key in given.metrics for key in metrics):
        raise PerfkitError(
            f"The run {given.name!r} has no steps, so it cannot be the baseline. "
            f"Give one that trained, such as {trained[0].name!r}."
        )


def _without_parents(records: list[RunRecord], parents: set[str | None], notes: list[str]) -> list[RunRecord]:
    empty = {run.run_id: run.name for run in records if run.run_id in parents and not run.has_steps}
    if not empty or len(empty) == len(records):
        return records
    names = ", ".join(list(empty.values())[:_MOST_NAMED]) + ", …" * (len(empty) > _MOST_NAMED)
    notes.append(f"Parent runs with no steps are left out: {names}.")
    return [run for run in records if run.run_id not in empty]


def _baseline_first(records: list[RunRecord], notes: list[str], *, are_named: bool) -> list[RunRecord]:
    """Leads with the first run that has steps. Where the user gave no order, a timed one is better."""
    first = min(records, key=lambda run: (not run.has_steps, not (are_named or run.figure("step_ms"))))
    if are_named and first is not records[0]:
        notes.append(f"{records[0].name} has no steps, so the baseline is {first.name}.")
    return [first, *(run for run in records if run is not first)]


def _short_names(stores: Sequence[Store]) -> dict[Store, str]:
    """What tells the stores apart, such as the numbers of Hydra's jobs."""
    parts = [str(store).split("/") for store in stores]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({own[end] for own in parts}) == 1:
            for own in parts:
                del own[end]
    return {store: "/".join(own) for store, own in zip(stores, parts, strict=True)}
