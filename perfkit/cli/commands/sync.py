import typer

from perfkit.cli.options import TrackingUri


def sync(tracking_uri: TrackingUri = None) -> None:
    """Send what a run could not deliver."""
    from perfkit.report.tables import printable
    from perfkit.tracking.store import Store
    from perfkit.tracking.sync import deliver_leftovers

    failures = []
    for outcome in deliver_leftovers(Store.chosen(tracking_uri)):
        failures.append(outcome.failed)
        for line in (*outcome.notices, outcome.message):
            typer.echo(printable(line), err=outcome.failed)
    if not failures:
        typer.echo("Nothing is waiting to be sent.")
    if any(failures):
        raise typer.Exit(1)
