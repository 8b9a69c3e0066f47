import shlex
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri


def demo(
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Training steps in each run.")] = 30,
    tracking_uri: TrackingUri = None,
) -> None:
    """Train a ResNet plainly, under two memory budgets and as a tuned pipeline, and compare the runs."""
    from perfkit.cli.demo_task import BUDGETS, EXPERIMENT, PIPELINE
    from perfkit.cli.demo_task.names import unused_suffix
    from perfkit.comparison.logged_page import log_page
    from perfkit.comparison.selection import comparing
    from perfkit.formats.sizes import MIB
    from perfkit.tracking.run import TrackedRun
    from perfkit.tracking.store import Store

    store = Store.chosen(tracking_uri)
    typer.echo(f"Training a 26-layer ResNet four ways, {steps} steps each. The runs go to {store}\n")
    suffix = unused_suffix(store)
    names = [name + suffix for name in BUDGETS]
    baseline = TrackedRun(EXPERIMENT, run_name=names[0], store=store)
    baseline.begin()  # Its writer makes the store while torch loads.
    import torch

    from perfkit.cli.demo_task.pipeline import train_in_pipeline
    from perfkit.cli.demo_task.training import train

    begun = baseline.ids()[0]
    baseline.close()
    has_pipeline = train_in_pipeline(store, PIPELINE + suffix, steps)
    plain, summary = train(store, names[0], None, steps, run_id=begun)
    peak, activations = (summary[f"summary/{name}_mib"] * MIB for name in ("peak", "activation"))
    states = [
        train(store, name, int(peak - (1 - share) * activations), steps)[0]
        for name, share in zip(names, BUDGETS.values(), strict=True)
        if share is not None
    ]
    typer.echo()
    names += [PIPELINE + suffix] * has_pipeline
    with comparing(names, experiment=EXPERIMENT, tracking_uri=store.uri) as (comparison, last):
        comparison.print()
        log_page(comparison.to_html(), last)
    same = all(torch.equal(state[key], value) for state in states for key, value in plain.items())
    typer.echo(f"The plain and budget runs' weights {'are bit-identical' if same else 'differ'}.")
    option = f" --tracking-uri {shlex.quote(str(store))}" if tracking_uri else ""
    typer.echo(f"\nTo see this comparison, the runs and their plans in MLflow: perfkit ui{option}")
