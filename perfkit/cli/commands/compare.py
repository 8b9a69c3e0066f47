from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError

GATE_FAILED, GATE_UNDECIDED = 1, 3
LOGGED_PAGE = "comparison/report.html"


def compare(
    runs: Annotated[list[str] | None, typer.Argument(help="Run ids, or names that are unique.")] = None,
    experiment: Annotated[
        str | None, typer.Option(help="Where to look for names. Without runs, compare all of its runs.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The run to compare with. By default the first.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Also compare this metric's last value. May be repeated.")
    ] = None,
    fail_if_slower: Annotated[
        str | None, typer.Option(help="Exit with 1 if a run is this much slower than the baseline, as in 5%.")
    ] = None,
    fail_if_larger: Annotated[
        str | None, typer.Option(help="Exit with 1 if a run's peak memory is this much larger, as in 5%.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the figures to this CSV file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the comparison to this page.")] = None,
    log: Annotated[
        bool, typer.Option("--log", help=f"Also log the page to the last run, as {LOGGED_PAGE}.")
    ] = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Show runs side by side, as ratios to a baseline."""
    from perfkit.comparison.comparison import Comparison
    from perfkit.comparison.gate import Gate, parse_limit
    from perfkit.core.collector import without_collecting
    from perfkit.formats.files import write_atomically
    from perfkit.report.tables import print_tables
    from perfkit.tracking.reading import read_runs, store_to_read
    from perfkit.tracking.run import TrackedRun

    if not runs and experiment is None:
        raise PerfkitError("No runs were named. Give their ids or names, or --experiment NAME.")
    if csv and html and csv.expanduser().resolve() == html.expanduser().resolve():
        raise PerfkitError(f"--csv and --html both name {csv}. Use two different files.")
    gate = Gate(
        parse_limit(fail_if_slower, "--fail-if-slower"), parse_limit(fail_if_larger, "--fail-if-larger")
    )
    metrics = [key.strip() for key in metric or ()]
    # Loading MLflow makes a great many objects, and little garbage.
    with without_collecting(), store_to_read(tracking_uri) as store:
        records = read_runs(store, runs or (), experiment=experiment, baseline=baseline, metrics=metrics)
        comparison = Comparison(records, metrics)
        gate.judge(comparison)
        remarks = gate.lines()
        page = comparison.to_html(remarks) if html or log else ""
        if csv:
            write_atomically(csv, comparison.to_csv().encode())
        if html:
            write_atomically(html, page.encode())
        comparison.print()
        if log:
            print_tables((), [f"The page goes to {comparison.labels[-1]}'s artifacts, as {LOGGED_PAGE}."])
            last = TrackedRun(experiment or "", store=store, run_id=records[-1].run_id)
            last.log_artifact(LOGGED_PAGE, page)
            last.close()
    print_tables((), remarks)
    if gate.failures:
        raise typer.Exit(GATE_FAILED)
    if gate.doubts:
        raise typer.Exit(GATE_UNDECIDED)
