"""What the installed MLflow can do. Loading it takes seconds, so only rare questions do."""

from __future__ import annotations

import sys
from importlib import metadata
from importlib.util import find_spec

from perfkit.errors import PerfkitError
from perfkit.tracking.redaction import DATABASE_SCHEMES

_BUILT_IN_SCHEMES = {"file", "http", "https", "databricks", *DATABASE_SCHEMES}


def has_mlflow() -> bool:
    spec = find_spec("mlflow")
    return spec is not None and spec.origin is not None  # A mere folder named `mlflow` has no origin.


def require_mlflow() -> None:
    if not has_mlflow():
        raise PerfkitError(
            f"This needs MLflow, which is not installed for {sys.executable}. Run `pip install mlflow`."
        )


def supports_scheme(scheme: str) -> bool:
    if scheme in _BUILT_IN_SCHEMES or scheme in metadata.entry_points(group="mlflow.tracking_store").names:
        return True
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    return scheme in _tracking_store_registry._registry


def refuses_file_store() -> bool:
    """Whether MLflow refuses a file store. The releases that do have a variable to allow it."""
    from mlflow import environment_variables

    allowed = getattr(environment_variables, "MLFLOW_ALLOW_FILE_STORE", None)
    return allowed is not None and not allowed.get()


def can_migrate_file_store() -> bool:
    return find_spec("mlflow.store.fs2db") is not None


def serves_with_uvicorn() -> bool:
    """Whether `mlflow server` runs on uvicorn, and so takes `--uvicorn-opts`."""
    return _release() >= (3, 3)


def ui_has_runs_tab() -> bool:
    """Whether an experiment's page has tabs, with the runs at `/runs`. In older releases it is the runs."""
    return _release() >= (3, 3)


def ui_fits_pictures_side_by_side() -> bool:
    """Whether the compare page keeps two runs' pictures apart. In older releases they overlap."""
    return _release() >= (3, 3)


def _release() -> tuple[int, ...]:
    import mlflow
    from packaging.version import Version

    return Version(mlflow.__version__).release
