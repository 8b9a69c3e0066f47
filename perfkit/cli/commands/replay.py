from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import BatchSize
from perfkit.errors import PerfkitError

OUT_OF_MEMORY = -1  # Exprimo's mark


class CsvLayout(StrEnum):
    """Whether the CSV file has a row for each placement, or for each batch."""

    WIDE = "wide"
    LONG = "long"


def replay(
    model: Annotated[
        str, typer.Argument(help="A torchvision name, package.module:function, or the file of a net.")
    ],
    folder: Annotated[Path, typer.Argument(help="Saved placements, or the --log-dir of a search.")],
    csv: Annotated[Path, typer.Option(help="Where to write the milliseconds. -1 marks out of memory.")],
    layout: Annotated[
        CsvLayout,
        typer.Option("--format", case_sensitive=False, help="A row for each placement, or each batch."),
    ] = CsvLayout.WIDE,
    batches: Annotated[int, typer.Option(min=1, max=1_000_000, help="Batches to time per placement.")] = 50,
    drop_batches: Annotated[
        int, typer.Option(min=0, max=1_000_000, help="Untimed batches to run first.")
    ] = 1,
    every: Annotated[int, typer.Option(min=1, help="Time only every Nth generation.")] = 1,
    last_generation: Annotated[int | None, typer.Option(min=0, help="Skip all later generations.")] = None,
    device_map: Annotated[
        str | None,
        typer.Option(
            help="A device for each index: cpu,cuda:0 or 1=cuda:0,2=cuda:1. By default a plan's own; "
            "otherwise 0 is cpu, and n is cuda:n-1."
        ),
    ] = None,
    memory_limit: Annotated[
        str | None, typer.Option(help="Such as 6GiB. A higher peak on any device counts as out of memory.")
    ] = None,
    batch_size: BatchSize = None,
) -> None:
    """Time saved placements on real training steps."""
    import gc
    import statistics

    from perfkit.formats.files import write_atomically
    from perfkit.formats.sizes import parse_size
    from perfkit.placement.commands.placement_files import saved_placements
    from perfkit.report.tables import as_csv, printable

    limit = None if memory_limit is None else parse_size(memory_limit, "--memory-limit")
    saved = saved_placements(folder, every, last_generation)
    if csv.expanduser().is_dir() or csv.expanduser().resolve() in [one.path.resolve() for one in saved]:
        raise PerfkitError(f"--csv {csv} is a folder or one of the placements. Choose another file.")

    from perfkit.placement.commands.replay import ReplayModel, read_device_map, time_batches

    # Or the collection before each placement would search all of torch. No model may exist yet.
    gc.freeze()
    devices, replayed = (
        None if device_map is None else read_device_map(device_map),
        ReplayModel(model, batch_size),
    )
    for one in saved:  # A bad file is refused before anything is timed.
        replayed.plan_of(one, devices)
    rows: list[list[str | float]] = []
    for one in saved:
        times = time_batches(replayed, one, devices, drop_batches, batches, limit)
        shown = "out of memory" if times is None else f"{statistics.median(times):.2f} ms a step"
        typer.echo(printable(f"{one.path.name}: {shown}"))
        cells = [OUT_OF_MEMORY] if times is None else [round(ms, 4) for ms in times]
        if layout is CsvLayout.WIDE:
            rows.append([one.label, *(cells * batches)[:batches]])
        else:
            rows += [[one.label, cell] for cell in cells]
        write_atomically(csv, as_csv(rows).encode())  # Each time, so that Ctrl-C loses nothing.
    typer.echo(printable(f"Saved as {csv}"))
