"""Options that several commands share."""

from typing import Annotated

import typer

TrackingUri = Annotated[
    str | None,
    typer.Option(
        help="The MLflow store. By default MLFLOW_TRACKING_URI, else mlruns/mlflow.db.", show_default=False
    ),
]
