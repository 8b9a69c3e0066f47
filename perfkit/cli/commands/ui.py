import os
import socket
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError

_SERVERS = ("http", "https", "databricks", "arn", "azureml")


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5000,
    tracking_uri: TrackingUri = None,
) -> None:
    """Start the MLflow UI for your runs, reachable only from this machine."""
    from perfkit.cli.mlflow_server import HOST, pages, serve
    from perfkit.tracking.reading import stores_to_read

    with stores_to_read([tracking_uri or ""]) as (store, *others):
        if others:
            raise PerfkitError(
                f"That folder holds {1 + len(others)} stores, and MLflow shows one. Give one, such as "
                f"{store}, or see them together with `perfkit compare --html FILE`."
            )
        if store.scheme in _SERVERS:
            typer.echo(f"The store is a server, which has its own UI: {store}")
            return
        store.require()
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise PerfkitError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from None
        addresses = pages(store, port)
        typer.echo("Open one of these once MLflow has started. Ctrl-C stops it.\n")
        for name, address in addresses.items():
            typer.echo(f"{name}: {address}\n")
        if "Comparison" not in addresses:
            typer.echo("`perfkit compare --experiment NAME --log` adds a page that compares the runs.\n")
        raise typer.Exit(serve(store, port))
