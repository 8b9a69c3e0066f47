"""Runs MLflow's server for `perfkit ui`, and gives the addresses of its pages."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import psutil

from perfkit.comparison.logged_page import LOGGED_PAGE, run_with_newest_page
from perfkit.errors import PerfkitError
from perfkit.report.runs import loss_key
from perfkit.tracking.installed import serves_with_uvicorn, ui_has_runs_tab
from perfkit.tracking.reading import latest_experiment_id
from perfkit.tracking.store import Store

HOST = "127.0.0.1"
_TRAINING_VIEW = {"workflowType": "machine_learning"}  # Without it, MLflow shows no training runs.
_VIEW, _COLUMN_PIXELS = "perfkit", 180
# MLflow's own defaults. Older releases do not fill in what a saved view lacks, and crash.
_DEFAULT_VIEW: dict[str, Any] = {
    "orderByKey": "attributes.start_time",
    "orderByAsc": False,
    "searchFilter": "",
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "modelVersionFilter": "All Runs",
    "runsExpanded": {},
    "runsPinned": [],
    "runsHidden": [],
    "runsVisibilityMap": {},
    "runsHiddenMode": "FIRST_10_RUNS",
    "groupBy": None,
    "groupsExpanded": {},
    "autoRefreshEnabled": True,
    "globalLineChartConfig": {"xAxisKey": "step", "lineSmoothness": 0, "selectedXAxisMetricKey": ""},
}
_STOP_S, _RUNS_FOR_A_LOSS = 5, 20


def pages(store: Store, port: int) -> dict[str, str]:
    """Returns the addresses of the newest experiment's runs, and of its newest comparison if it has one."""

    def address(path: str, **query: str) -> str:
        return f"http://{HOST}:{port}/#/{path}?{urlencode(_TRAINING_VIEW | query)}"

    if (experiment := latest_experiment_id(store)) is None:
        return {"Runs": address("experiments")}
    # Older releases open on the runs, and 3.1 has no such tab.
    runs = f"experiments/{experiment}" + "/runs" * ui_has_runs_tab()
    try:
        _save_view(store, experiment)
        found = {"Runs": address(runs, viewStateShareKey=_VIEW)}
    except PerfkitError:  # A store that cannot be written is still worth seeing.
        found = {"Runs": address(runs)}
    if run_id := run_with_newest_page(store, experiment):
        return {
            "Comparison": address(f"experiments/{experiment}/runs/{run_id}/artifacts/{LOGGED_PAGE}")
        } | found
    return found


def _save_view(store: Store, experiment_id: str) -> None:
    """Saves the list's columns in a tag, as MLflow's Share button does. An address cannot hold them."""
    with store.reading() as client:
        runs = client.search_runs([experiment_id], max_results=_RUNS_FOR_A_LOSS)
        timed_first = sorted((run.data.metrics for run in runs), key=lambda own: "time/step_ms" not in own)
        keys = filter(None, ("summary/step_ms", "summary/peak_mib", loss_key(timed_first)))
        columns = [f"metrics.`{key}`" for key in keys]
        widths = dict.fromkeys(columns, _COLUMN_PIXELS)
        view = _DEFAULT_VIEW | {"selectedColumns": columns, "columnOrder": columns, "columnWidths": widths}
        client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))


def serve(store: Store, port: int) -> int:
    """Serves until Ctrl-C or SIGTERM. If the server ends by itself, returns its exit status."""
    arguments = ["--host", HOST, "--port", str(port), "--workers", "1"]
    if serves_with_uvicorn():  # Its lines would push the addresses off the screen.
        arguments.append("--uvicorn-opts=--no-access-log")
    if store.database:
        arguments += ["--default-artifact-root", str(store.artifact_root), "--no-serve-artifacts"]
    # The job runner starts a process for each kind of GenAI job, and viewing runs needs none.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    environment["MLFLOW_BACKEND_STORE_URI"] = store.uri  # In an argument, a password would show in `ps`.
    command = [sys.executable, "-P", "-m", "mlflow", "server", *arguments]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with _without_ctrl_c():
            server = subprocess.Popen(command, env=environment)
        return server.wait()
    finally:
        _stop(psutil.Process().children(recursive=True))


@contextlib.contextmanager
def _without_ctrl_c() -> Iterator[None]:
    """Holds Ctrl-C back, and for good from a process that starts here.

    A terminal sends it to each of MLflow's processes, which pass it on again and end in tracebacks.
    """
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(processes: list[psutil.Process]) -> None:
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(processes, _STOP_S)
    finally:  # A second Ctrl-C does not wait.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
