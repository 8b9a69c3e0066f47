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
    max_memory: Annotated[
        str | None, typer.Option(help="A limit on the whole peak, such as 6GiB, or min.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="For a torchvision model; 8 by default.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="Plan recompute alone, and save that for ActivationCheckpointing(plan=)."),
    ] = None,
    memory_plan: Annotated[
        Path | None, typer.Option(help="Where to save the plan for MemoryBudget(plan=).")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Plan one model's step for less memory, and compare a step with and without the plan."""
    is_recompute_alone = budget is not None or output is not None
    if memory_plan is not None and is_recompute_alone:
        raise PerfkitError(
            "--memory-plan saves MemoryBudget's plan, but --budget and --output plan recompute alone. "
            "Give --memory-plan with --max-memory, and neither of those."
        )
    if is_recompute_alone and (max_memory or "").strip().lower() == "min":
        raise PerfkitError(
            "--max-memory min uses every technique, but --budget and --output plan recompute alone. "
            "Save its plan with --memory-plan, or give --budget min."
        )
    from perfkit.memory.activation_checkpointing import ActivationCheckpointing
    from perfkit.memory.memory_budget import MemoryBudget
    from perfkit.trainer.logger import mlflow_logger
    from perfkit.trainer.model_argument import load_model, run_one_step

    callback: ActivationCheckpointing | MemoryBudget
    if is_recompute_alone or (max_memory is None and memory_plan is None):
        callback = ActivationCheckpointing(budget, max_memory=max_memory, verify=True)
    else:
        callback = MemoryBudget(max_memory, verify=True)
    if output is not None and budget is None and max_memory is not None:
        typer.echo(
            "--output plans recompute alone. With --memory-plan in its place, every technique is used."
        )
    module, batch = load_model(model, batch_size)
    run_one_step(
        module, batch, callback, mlflow_logger(EXPERIMENT, run_name=model, tracking_uri=tracking_uri)
    )
    plan = callback.plan
    if plan is None:
        raise PerfkitError(f"The step of {model} ran no backward pass. Return a loss from training_step.")
    typer.echo(f"\n{plan}")
    if path := output or memory_plan:
        plan.save(path)
        typer.echo(f"Saved as {path}, for {type(callback).__name__}(plan=).")
