from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import BatchSize, CheckpointBudget, Config, DeviceGraphFile, TrackingUri


def place(
    config: Config,
    output: Annotated[Path | None, typer.Option(help="Where to save the plan.")] = None,
    optimizer: Annotated[
        str | None,
        typer.Option(help="Replaces the config's optimizer and search options. If unsure, use auto."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The random seed. By default the config's, or 0.")
    ] = None,
    device_graph: DeviceGraphFile = None,
    batch_size: BatchSize = None,
    budget: CheckpointBudget = None,
    output_net: Annotated[Path | None, typer.Option(help="Where to save the net with its devices.")] = None,
    log_dir: Annotated[Path | None, typer.Option(help="A folder for the history, logs and pictures.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Search for the fastest placement of a model's layers on a set of devices."""
    from perfkit.placement.commands.place import Destinations, run_search
    from perfkit.placement.commands.sources import load_source
    from perfkit.tracking.store import Store

    store = Store.chosen(tracking_uri)
    source = load_source(config, device_graph, batch_size, budget)
    run_search(
        source, optimizer, seed, Destinations(output, output_net, log_dir or source.config.log_dir, store)
    )
