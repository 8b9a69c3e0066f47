"""Plans from files and from MLflow runs."""

from __future__ import annotations

import os
import re
import tempfile
from typing import Any, TypeVar

from perfkit.errors import PerfkitError
from perfkit.formats.files import Document, parse_json, read_bytes
from perfkit.formats.plans import Plan, plan_from_data
from perfkit.tracking.run_files import files_of_run, is_run_uri
from perfkit.tracking.store import Store

Kind = TypeVar("Kind", bound=Document)


def load_plan(source: str | os.PathLike[str]) -> Plan:
    """The plan in a file, or at a URI such as `runs:/<run id>/plans/checkpoint.json`.

    A run is looked for in the store that `MLFLOW_TRACKING_URI` names, else in `mlruns/mlflow.db`.
    """
    if not isinstance(source, str | os.PathLike):
        raise PerfkitError(f"{source!r:.60} is not a plan's source. Give a path or a runs:/ URI.")
    name = os.fspath(source)
    content = download(name.strip()) if is_run_uri(name) else read_bytes(name)
    return plan_from_data(parse_json(content, name), name)


def resolve_plan(source: Any, kind: type[Kind]) -> Kind:
    """Returns a plan of class `kind`, given such a plan, a path or a URI."""
    plan = source if isinstance(source, Document) else load_plan(source)
    if not isinstance(plan, kind):
        name = "The plan given" if plan is source else str(source)
        raise PerfkitError(f"{name} is a {type(plan).__name__}. Give a {kind.__name__} here.")
    return plan


def download(uri: str) -> bytes:
    """Returns the content of the artifact at a `runs:/` URI."""
    match = re.fullmatch(r"runs:/+([^/\s]+)/+(.+)", uri, re.IGNORECASE)
    if not match:
        raise PerfkitError(
            f"{uri}: not a run's file. Give runs:/<run id>/plans/checkpoint.json, or the like."
        )
    path, store = match[2], Store.chosen()
    with store.reading() as client, tempfile.TemporaryDirectory() as folder:
        _, files = files_of_run(client, store, match[1], uri)
        beside = files.list_artifacts(path.rpartition("/")[0] or None)
        if path not in [file.path for file in beside if not file.is_dir]:
            plans = [file.path for file in files.list_artifacts("plans")]
            known = ", ".join(plan for plan in plans if plan.endswith(".json")) or "none"
            raise PerfkitError(f"{uri}: the run has no such file. Give one of its plans: {known}.")
        return read_bytes(files.download_artifacts(path, folder))
