import gc
import logging
import os
import sys

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["PERFKIT_PLANNER_EFFORT"] = "0.1"  # Any plan that fits must be exact, the fastest or not.
# Hundreds of processes import perfkit, and each would compile it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
if "PYTEST_XDIST_WORKER" in os.environ:  # Workers fill the cores, and OpenMP's threads would spin for others.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _planner_effort(request, monkeypatch):
    if request.node.get_closest_marker("full_search"):
        monkeypatch.delenv("PERFKIT_PLANNER_EFFORT")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    return (yield) + 1  # The spare one works while another waits out a timeout.


def pytest_collection(session):
    gc.disable()  # Importing torch, Lightning and MLflow makes millions of objects and no garbage.


def pytest_collection_finish(session):
    gc.freeze()
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skips a test in which perfkit, in any process, refused a feature that needs a later torch."""
    report = yield
    if report.failed:
        from perfkit._torch.features import FEATURES, why_too_old

        for reason in filter(None, map(why_too_old, FEATURES)):
            if reason in str(call.excinfo.value):
                report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
