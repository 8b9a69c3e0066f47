"""Keeps a later demo's run names apart from an earlier one's."""

from __future__ import annotations

import functools
import itertools

from perfkit.cli.demo_task import BUDGETS, EXPERIMENT, PIPELINE
from perfkit.tracking.finding import all_pages
from perfkit.tracking.store import Store


def unused_suffix(store: Store) -> str:
    """Returns "" for the store's first demo, "-v2" for its second, and so on."""
    if store.is_missing:
        return ""
    with store.reading() as client:
        found = client.get_experiment_by_name(EXPERIMENT)
        runs = all_pages(functools.partial(client.search_runs, [found.experiment_id])) if found else []
    taken = {run.info.run_name for run in runs}
    suffixes = itertools.chain([""], (f"-v{count}" for count in itertools.count(2)))
    return next(it for it in suffixes if taken.isdisjoint(name + it for name in (*BUDGETS, PIPELINE)))
