from pathlib import Path
from typing import Annotated

import typer

from perfkit.errors import PerfkitError

GATE_FAILED, GATE_UNDECIDED = 1, 3


def compare(
    runs: Annotated[
        list[str] | None, typer.Argument(help="Run ids or names. A name that several share means the newest.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(help="Where to look for names. Without runs, compare all of its runs.")
    ] = None,
    parent: Annotated[
        str | None, typer.Option(help="Only the runs nested in this one, such as a sweep's trials.")
    ] = None,
    filter_string: Annotated[
        str | None,
        typer.Option(
            "--filter", help="Only the runs that pass this MLflow filter, as in 'metrics.acc > 0.9'."
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The run to compare with. By default the first that has steps.")
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            help="A figure such as step_ms, a metric or a parameter. Add DESC for the largest first."
        ),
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
        bool, typer.Option("--log", help="Also log the page to the last run, for `perfkit ui` to show.")
    ] = False,
    tracking_uri: Annotated[
        list[str] | None,
        typer.Option(
            help="An MLflow store, or a folder that holds stores. May be repeated. "
            "By default MLFLOW_TRACKING_URI, else mlruns/mlflow.db."
        ),
    ] = None,
) -> None:
    """Show runs side by side, as ratios to a baseline."""
    from perfkit.comparison.gate import Gate, parse_limit
    from perfkit.comparison.logged_page import LOGGED_PAGE, log_page
    from perfkit.comparison.selection import comparing
    from perfkit.core.collector import without_collecting
    from perfkit.formats.files import write_atomically
    from perfkit.report.tables import print_tables

    if csv and html and csv.expanduser().resolve() == html.expanduser().resolve():
        raise PerfkitError(f"--csv and --html both name {csv}. Use two different files.")
    gate = Gate(
        parse_limit(fail_if_slower, "--fail-if-slower"), parse_limit(fail_if_larger, "--fail-if-larger")
    )
    chosen = comparing(
        runs,
        experiment=experiment,
        parent=parent,
        filter_string=filter_string,
        baseline=baseline,
        sort=sort,
        metrics=metric,
        tracking_uri=tracking_uri,
    )
    # Loading MLflow makes a great many objects, and little garbage.
    with without_collecting(), chosen as (comparison, last):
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
            log_page(page, last)
    print_tables((), remarks)
    if gate.failures:
        raise typer.Exit(GATE_FAILED)
    if gate.doubts:
        raise typer.Exit(GATE_UNDECIDED)
