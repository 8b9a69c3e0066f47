"""Makes a saved model one of a run's logged models, and registers it. Repeating that does no harm."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path
from typing import IO

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from perfkit.tracking.keys import MODEL_TAG
from perfkit.tracking.manifests import MODEL_FOLDER, MODEL_MANIFEST, ModelManifest
from perfkit.tracking.trouble import http_status

_PROGRESS_TAG = "perfkit.model_key"  # the manifest's key, and the id of the model that was made for it


def send_model(client: MlflowClient, run_id: str, archive: Path | IO[bytes], scratch: Path | None) -> None:
    """Logs the model in `archive`, which it unpacks in `scratch`. Call it with the store in use."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, zipfile.ZipFile(archive) as packed:
        packed.extractall(folder)
        manifest, files = ModelManifest.load(Path(folder, MODEL_MANIFEST)), Path(folder, MODEL_FOLDER)
        run = client.get_run(run_id)
        if model_id := _model_for(client, run, manifest):
            _upload(client, run, model_id, files, manifest.step)
            uri = f"models:/{model_id}"
        else:  # Each has a folder of its own, or a resumed fit would change a registered version.
            client.log_artifacts(run_id, str(files), path := f"model-{manifest.key[:8]}")
            uri = f"runs:/{run_id}/{path}"
    if name := manifest.registered_name:
        uri = f"models:/{name}/{_register(client, run, name, uri, manifest.key)}"
    client.set_tag(run_id, MODEL_TAG, uri)


def _model_for(client: MlflowClient, run: Run, manifest: ModelManifest) -> str | None:
    """Returns the logged model's id, or None from an MLflow 2 server, which has no logged models."""
    key, _, model_id = run.data.tags.get(_PROGRESS_TAG, "").partition(" ")
    if key == manifest.key:
        return str(model_id)
    tags = {"perfkit.checkpoint": manifest.checkpoint} if manifest.checkpoint else {}
    try:
        model = client.create_logged_model(
            run.info.experiment_id, MODEL_FOLDER, run.info.run_id, tags, dict(run.data.params)
        )
    except MlflowException as error:
        if http_status(error) != 404 or error.error_code == "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    client.set_tag(run.info.run_id, _PROGRESS_TAG, f"{manifest.key} {model.model_id}")
    return str(model.model_id)


def _upload(client: MlflowClient, run: Run, model_id: str, files: Path, step: int) -> None:
    logged = client.get_logged_model(model_id)
    if str(logged.status) != "READY":
        model = Model.load(files)
        model.run_id, model.artifact_path = run.info.run_id, logged.artifact_location
        model.model_id = model.model_uuid = model_id
        model.save(files / "MLmodel")
        client.log_model_artifacts(model_id, str(files))
        client.finalize_logged_model(model_id, "READY")
    if model_id not in [output.model_id for output in getattr(run.outputs, "model_outputs", ())]:
        client.log_outputs(run.info.run_id, [LoggedModelOutput(model_id, step)])


def _register(client: MlflowClient, run: Run, name: str, uri: str, key: str) -> str:
    """Returns the version. An earlier try may have made it, and lost the answer."""
    for found in client.search_model_versions(f"run_id = '{run.info.run_id}'"):
        if (
            found.name == name
            and client.get_model_version(name, found.version).tags.get(_PROGRESS_TAG) == key
        ):
            return str(found.version)
    return str(mlflow.register_model(uri, name, tags={_PROGRESS_TAG: key}).version)
