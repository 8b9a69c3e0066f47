from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli.options import TrackingUri
from perfkit.errors import PerfkitError

EXPERIMENT = "perfkit-checkpoint"


def checkpoint(
    model: Annotated[str, typer.Argument(help="A torchvision name, or package.module:function.")],
    budget: Annotated[
        str | None, typer.Option(help="A fraction of the activation peak (0.4, 40%), or min.")
    ] = None,
    max_memory: Annotated[str | None, typer.Option(help="A limit on total memory, such as 6GiB.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="For a torchvision model; 8 by default.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where to save the plan.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Plan one model's recompute, and compare a step with and without the plan."""
    from perfkit.memory.activation_checkpointing import ActivationCheckpointing
    from perfkit.trainer.logger import mlflow_logger
    from perfkit.trainer.model_argument import load_model, run_one_step

    callback = ActivationCheckpointing(budget, max_memory=max_memory, verify=True)
    module, batch = load_model(model, batch_size)
    run_one_step(
        module, batch, callback, mlflow_logger(EXPERIMENT, run_name=model, tracking_uri=tracking_uri)
    )
    plan = callback.plan
    if plan is None:
        raise PerfkitError(f"The step of {model} ran no backward pass. Return a loss from training_step.")
    typer.echo(f"\n{plan}")
    if output is not None:
        plan.save(output)
        typer.echo(f"Saved as {output}")
