"""`MLFLOW_TRACKING_URI`, which perfkit also sets, so that MLflow's own calls use the logger's store."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from perfkit.tracking.keys import digest

_URI = "MLFLOW_TRACKING_URI"
# The hash of the URI that perfkit set. A logger made later, or in a child process, must choose for itself.
_SET_BY_PERFKIT = "PERFKIT_SHARED_STORE"


def users_tracking_uri() -> str:
    """Returns `MLFLOW_TRACKING_URI`, or "" if it is unset or perfkit set it."""
    uri = os.environ.get(_URI, "").strip()
    return "" if digest(uri) == os.environ.get(_SET_BY_PERFKIT) else uri


def share_with_mlflow(uri: str) -> None:
    """Makes this the store of MLflow's own calls, unless the user has chosen one or is at work in one."""
    if users_tracking_uri():
        return
    if (fluent := sys.modules.get("mlflow.tracking.fluent")) and (
        fluent.active_run() or fluent._active_experiment_id
    ):
        return
    os.environ.update({_URI: uri, _SET_BY_PERFKIT: digest(uri)})


def has_mlflows_own_store() -> bool:
    """Whether this folder holds a store that MLflow uses when it is given none."""
    return os.path.exists("mlflow.db") or any(Path("mlruns").glob("*/meta.yaml"))
