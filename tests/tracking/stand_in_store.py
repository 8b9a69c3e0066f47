"""An MLflow plugin with the habits of hosted stores. Its runs are in the database that STAND_IN_URI names."""

import os
import uuid
from types import SimpleNamespace
from unittest import mock

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import UNAUTHENTICATED
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils import validation

SCHEMES = ("arn", "azureml", "databricks")
TOKEN = "made-up-notebook-token"


class StandIn(SqlAlchemyStore):
    def __init__(self, store_uri, artifact_uri):
        database = os.environ["STAND_IN_URI"]
        super().__init__(database, database.replace("sqlite:///", "file://") + ".artifacts")
        self.uri, self.batches = store_uri, 0

    def get_run(self, run_id):
        assert mlflow.get_tracking_uri() == self.uri  # SageMaker's plugin signs for the default store.
        if not run_id.startswith("Job_"):
            raise MlflowException.invalid_parameter_value(f"{run_id} is not an id of this store")
        return super().get_run(run_id)

    def create_run(self, *args, **kwargs):
        with mock.patch("uuid.uuid4", return_value=SimpleNamespace(hex=f"Job_{uuid.uuid4()}")):
            return super().create_run(*args, **kwargs)

    def get_experiment_by_name(self, name):
        if self.uri == "databricks" and os.environ.get("DATABRICKS_TOKEN") != TOKEN:
            raise MlflowException("Credential was not sent", UNAUTHENTICATED)
        return super().get_experiment_by_name(name)

    def create_experiment(self, name, *args, **kwargs):
        if self.uri == "databricks" and not name.startswith("/"):
            raise MlflowException.invalid_parameter_value(f"Got an invalid experiment name {name!r}")
        return super().create_experiment(name, *args, **kwargs)

    def search_runs(self, experiment_ids, *args, **kwargs):
        if len(experiment_ids) > 100:
            raise MlflowException.invalid_parameter_value("Too many experiment_ids. Maximum 100")
        return super().search_runs(experiment_ids, *args, **kwargs)

    def log_batch(self, *args, **kwargs):
        self.batches += 1
        with mock.patch.object(validation, "is_windows", return_value=True):  # There, colons are refused.
            return super().log_batch(*args, **kwargs)
