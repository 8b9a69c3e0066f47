import shlex
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri

BUDGETS = (None, 0.6, 0.4)


def demo(
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Training steps in each run.")] = 24,
    tracking_uri: TrackingUri = None,
) -> None:
    """Train a ResNet plain and under two memory budgets, log each run, and compare them."""
    from perfkit.report.comparison import Comparison
    from perfkit.tracking.reading import read_runs
    from perfkit.tracking.store import Store

    store = Store.chosen(tracking_uri)
    typer.echo(f"Training a 50-layer ResNet three ways, {steps} steps each. The runs go to {store}\n")
    import torch

    from perfkit.cli.demo_task.training import train

    run_ids, states = zip(*(train(store, budget, steps) for budget in BUDGETS), strict=True)
    typer.echo()
    Comparison(read_runs(store, run_ids)).print()
    same = all(torch.equal(state[key], value) for state in states[1:] for key, value in states[0].items())
    typer.echo(f"The three runs' weights and buffers {'are bit-identical' if same else 'differ'}.")
    option = f" --tracking-uri {shlex.quote(str(store))}" if tracking_uri else ""
    typer.echo(f"\nTo see the runs and their plans in MLflow: perfkit ui{option}")
