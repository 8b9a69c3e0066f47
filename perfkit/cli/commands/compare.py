from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError


def compare(
    runs: Annotated[list[str] | None, typer.Argument(help="Run ids, or names that are unique.")] = None,
    experiment: Annotated[
        str | None, typer.Option(help="Where to look for names. Without runs, compare all of its runs.")
    ] = None,
    baseline: Annotated[str | None, typer.Option(help="The run to divide by. By default the first.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the figures to this CSV file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the comparison to this page.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Show runs side by side, as ratios to a baseline."""
    from perfkit.formats.files import write_atomically
    from perfkit.report.comparison import Comparison
    from perfkit.tracking.reading import read_runs
    from perfkit.tracking.store import Store

    if not runs and experiment is None:
        raise PerfkitError("No runs were named. Give their ids or names, or --experiment NAME.")
    if csv and html and csv.absolute() == html.absolute():
        raise PerfkitError(f"--csv and --html both name {csv}. Give each a file of its own.")
    store = Store.chosen(tracking_uri)
    comparison = Comparison(read_runs(store, runs or (), experiment=experiment, baseline=baseline))
    if csv:
        write_atomically(csv, comparison.to_csv().encode())
    if html:
        write_atomically(html, comparison.to_html().encode())
    comparison.print()
