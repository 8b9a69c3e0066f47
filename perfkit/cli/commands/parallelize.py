from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri


def parallelize(
    model: Annotated[str, typer.Argument(help="A torchvision name, or package.module:function.")],
    devices: Annotated[int, typer.Option(help="How many equal devices to plan for.")],
    batch_size: Annotated[
        int | None,
        typer.Option(help="The total over all devices. By default 32, or the size of the function's batch."),
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="A DeepPool .prof file. Without one, layers are timed here.")
    ] = None,
    bandwidth: Annotated[
        str | None,
        typer.Option(
            help="The bandwidth of each device's link, such as 266GB/s or 100Gbit/s. A bare number is bytes "
            "per µs. By default DeepPool's 266000 with a profile, else measured here."
        ),
    ] = None,
    latency: Annotated[
        str | None,
        typer.Option(
            help="The latency of each link, such as 40us or 0.5ms; a bare number is µs. "
            "By default DeepPool's 40 with a profile, else measured here."
        ),
    ] = None,
    amplification_limit: Annotated[
        float | None,
        typer.Option(
            help="Limit each layer's time, summed over devices, to this multiple of its time on one."
        ),
    ] = None,
    configurations: Annotated[
        bool, typer.Option("--configurations", help="Only count the possible splits, without searching.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="Where to save the plan.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Give each layer its own split over the devices, and compare the searches with data parallelism."""
    from perfkit.layer_parallel.command.request import ParallelizeRequest
    from perfkit.layer_parallel.command.search import run_search, show_configurations

    request = ParallelizeRequest.checked(
        model, devices, batch_size, profile, bandwidth, latency, amplification_limit
    )
    if configurations:
        show_configurations(request, as_json)
    else:
        run_search(request, output, as_json, tracking_uri)
