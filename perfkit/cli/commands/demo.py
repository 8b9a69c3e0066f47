import shlex
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri

BUDGETS = (None, 0.6, 0.4)


def demo(
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Training steps in each run.")] = 20,
    tracking_uri: TrackingUri = None,
) -> None:
    """Train a ResNet plainly, under two memory budgets and as a tuned pipeline, and compare the runs."""
    from perfkit.cli.demo_task import EXPERIMENT
    from perfkit.comparison.comparison import Comparison
    from perfkit.tracking.reading import read_runs
    from perfkit.tracking.run import TrackedRun
    from perfkit.tracking.store import Store

    store = Store.chosen(tracking_uri)
    typer.echo(f"Training a 50-layer ResNet four ways, {steps} steps each. The runs go to {store}\n")
    tuned = TrackedRun(EXPERIMENT, run_name="tuned-pipeline", store=store)
    tuned.begin()  # Its writer makes the store while torch loads.
    import torch

    from perfkit.cli.demo_task.pipeline import train_in_pipeline
    from perfkit.cli.demo_task.training import train

    pipeline_id, _ = tuned.ids()
    tuned.close()  # The first rank logs from here on.
    train_in_pipeline(tuned, steps)
    run_ids, states = zip(*(train(store, budget, steps) for budget in BUDGETS), strict=True)
    typer.echo()
    Comparison(read_runs(store, [*run_ids, pipeline_id])).print()
    same = all(torch.equal(state[key], value) for state in states[1:] for key, value in states[0].items())
    typer.echo(f"The plain and budget runs' weights and buffers {'are bit-identical' if same else 'differ'}.")
    typer.echo("The pipeline normalises each micro-batch on its own, so its loss differs.")
    option = f" --tracking-uri {shlex.quote(str(store))}" if tracking_uri else ""
    typer.echo(f"\nTo see the runs and their plans in MLflow: perfkit ui{option}")
