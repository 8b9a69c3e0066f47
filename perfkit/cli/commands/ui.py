import os
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError

if TYPE_CHECKING:
    from perfkit.tracking.store import Store

HOST = "127.0.0.1"
_SERVERS = ("http", "https", "databricks", "arn", "azureml")


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    tracking_uri: TrackingUri = None,
) -> None:
    """Start the MLflow UI for your runs, reachable only from this machine."""
    from perfkit.tracking.reading import store_to_read

    with store_to_read(tracking_uri) as store:
        _serve(store, port)


def _serve(store: "Store", port: int) -> None:
    from perfkit.tracking.installed import serves_with_uvicorn, ui_has_runs_tab
    from perfkit.tracking.reading import latest_experiment_id

    if store.scheme in _SERVERS:
        typer.echo(f"The store is a server, which has its own UI: {store}")
        return
    store.require()
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise PerfkitError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from None
    experiment = latest_experiment_id(store)
    # Older releases open on the runs, and 3.1 has no such tab.
    tab = "/runs" if ui_has_runs_tab() else ""
    page = f"experiments/{experiment}{tab}" if experiment else "experiments"
    # Without the query, MLflow opens on a view that shows no training runs.
    typer.echo(f"Open http://{HOST}:{port}/#/{page}?workflowType=machine_learning once MLflow has started.")
    typer.echo("Ctrl-C stops it.")
    arguments = ["--host", HOST, "--port", str(port), "--workers", "1"]
    if serves_with_uvicorn():  # A line for each request would push that address off the screen.
        arguments.append("--uvicorn-opts=--no-access-log")
    if store.database:
        arguments += ["--default-artifact-root", str(store.artifact_root), "--no-serve-artifacts"]
    # The job runner starts a process for each kind of GenAI job, and viewing runs needs none.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    environment["MLFLOW_BACKEND_STORE_URI"] = store.uri  # In an argument, a password would show in `ps`.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", "server", *arguments], environment)
