from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri


def bench(
    config: Annotated[
        Path | None,
        typer.Argument(
            help="A JSON config, or saved results to report again. By default the built-in layers."
        ),
    ] = None,
    layer: Annotated[list[str] | None, typer.Option(help="Only this layer. Repeat it for more.")] = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="Only this batch size. Repeat it for more.")
    ] = None,
    variant: Annotated[list[str] | None, typer.Option(help="Only this variant, and the plain layer.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Rounds in which each variant is timed.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Steps in a run.")] = None,
    warmup: Annotated[int | None, typer.Option(min=0, help="Steps before the first run.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seeds the weights, inputs and run order.")] = None,
    forward_only: Annotated[bool, typer.Option("--forward-only", help="Time only the forward pass.")] = False,
    ranks: Annotated[int | None, typer.Option(min=1, help="Split each batch over DDP ranks.")] = None,
    device: Annotated[str | None, typer.Option(help="By default cuda if there is one, else cpu.")] = None,
    output: Annotated[Path | None, typer.Option(help="The JSON file for the raw results.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write the report to this CSV file.")] = None,
    svg: Annotated[Path | None, typer.Option(help="Also draw the ratios in this SVG file.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an unfinished sweep.")] = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Benchmark layers and their variants. Run the same command again to resume after Ctrl-C."""
    from perfkit.bench.command import BenchPaths, run_bench

    changes = {
        "layers": layer or None,
        "batch_sizes": batch_size or None,
        "variants": variant or None,
        "runs": runs,
        "repeats": repeats,
        "warmup": warmup,
        "seed": seed,
        "forward_only": forward_only or None,
        "ranks": ranks,
        "device": device,
    }
    given = {name: value for name, value in changes.items() if value is not None}
    run_bench(BenchPaths(config, output, csv, svg), given, restart, tracking_uri)
