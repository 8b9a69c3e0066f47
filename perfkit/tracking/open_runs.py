"""The run that someone else has opened for this process: by `mlflow.start_run()`, or by `mlflow run`."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from perfkit.tracking.environment import users_tracking_uri
from perfkit.tracking.store import Store, tidy_run_id


class OpenRun(NamedTuple):
    """A run that the user, or `mlflow run`, has opened and will end."""

    run_id: str
    store: Store | None  # None where nothing says which


_at_fork: list[OpenRun | None] = [None]  # MLflow forgets its active run in a forked process.
_inherited: list[OpenRun | None] = [None]


def open_run() -> OpenRun | None:
    if run := _active_run() or _inherited[0]:
        return run
    if run_id := tidy_run_id(os.environ.get("MLFLOW_RUN_ID", "")):
        uri = users_tracking_uri()
        return OpenRun(run_id, Store.at(uri) if uri else None)
    return None


def _active_run() -> OpenRun | None:
    """Returns the run of `mlflow.start_run()`, unless autologging opened it, unasked, around a fit."""
    active_run = getattr(sys.modules.get("mlflow.tracking.fluent"), "active_run", None)
    if active_run is None or (run := active_run()) is None or "mlflow.autologging" in run.data.tags:
        return None
    return OpenRun(run.info.run_id, Store.at(sys.modules["mlflow"].get_tracking_uri()))


def _before_fork() -> None:
    _at_fork[0] = _active_run() or _inherited[0]


def _in_child() -> None:
    _inherited[0] = _at_fork[0]


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
