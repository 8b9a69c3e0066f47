from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import BatchSize, CheckpointBudget, Config, DeviceGraphFile
from perfkit.errors import PerfkitError


def simulate(
    config: Config,
    placements: Annotated[
        list[Path],
        typer.Argument(help="What `place` writes, a mapping from name to index, or a net with devices."),
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one line of JSON for each placement.")
    ] = False,
    device_graph: DeviceGraphFile = None,
    batch_size: BatchSize = None,
    budget: CheckpointBudget = None,
) -> None:
    """Predict the time and memory of placements."""
    import json

    from perfkit.formats.sizes import format_size
    from perfkit.placement.commands.placement_files import read_placement
    from perfkit.placement.commands.sources import load_source
    from perfkit.report.tables import Table, print_tables

    problem = load_source(config, device_graph, batch_size, budget).problem
    owners, devices, outcomes = problem.graph.owners(), problem.hardware.names(), []
    for path in placements:
        placement = read_placement(path, owners, len(devices), of_net=problem.net is not None)
        try:
            outcomes.append(problem.simulate(placement))
        except PerfkitError as error:
            raise PerfkitError(f"{path}: {error}") from None
    rows = []
    for path, outcome in zip(placements, outcomes, strict=True):
        overflow = (
            int(outcome.overflow_bytes) if outcome.overflow_bytes.is_integer() else outcome.overflow_bytes
        )
        if as_json:
            line = {
                "makespan_ms": outcome.makespan_ms,
                "peak_bytes": outcome.peak_bytes,
                "overflow_bytes": overflow,
            }
            typer.echo(json.dumps(line))
        rows.append(
            [str(path), f"{outcome.makespan_ms:.2f}", *map(format_size, (*outcome.peak_bytes, overflow))]
        )
    if not as_json:
        header = ["placement", "ms", *(f"{device} peak" for device in devices), "overflow"]
        print_tables([Table(problem.graph.model, header, rows)])
