from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError


def sync(
    experiment: Annotated[
        str | None, typer.Option(help="The experiment to use for runs that their own experiment refuses.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Send MLflow the data that earlier runs could not deliver."""
    from perfkit.report.tables import printable
    from perfkit.tracking.store import Store
    from perfkit.tracking.sync import deliver_leftovers

    if experiment is not None and not experiment.strip():
        raise PerfkitError("--experiment is empty. Give an experiment's name, or leave it out.")
    failures = []
    for outcome in deliver_leftovers(Store.chosen(tracking_uri), experiment):
        failures.append(outcome.failed)
        for line in (*outcome.notices, outcome.message):
            typer.echo(printable(line), err=outcome.failed)
    if not failures:
        typer.echo("Nothing is waiting to be sent.")
    if any(failures):
        raise typer.Exit(1)
