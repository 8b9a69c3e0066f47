"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

TrackingUri = Annotated[
    str | None,
    typer.Option(
        help="The MLflow store. By default MLFLOW_TRACKING_URI, else mlruns/mlflow.db.", show_default=False
    ),
]


# Of `place` and `simulate`.
Config = Annotated[
    str,
    typer.Argument(
        help="A run config. Or, with --device-graph: a net, a traced graph (a path or a runs:/ URI), "
        "a torchvision name, or package.module:function.",
        show_default=False,
    ),
]

DeviceGraphFile = Annotated[
    Path | None, typer.Option(help="The devices and links, in place of the config's.")
]

BatchSize = Annotated[int | None, typer.Option(help="For a net (128 by default) or a torchvision model (8).")]

CheckpointBudget = Annotated[
    str | None, typer.Option(help="The ActivationCheckpointing budget that training will use, such as 0.5.")
]
