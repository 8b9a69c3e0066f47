import contextlib
import gc
import logging
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.scheduling import switch_less_often

# These begin first, so that no worker is left alone with one at the end. Those that mostly wait lie apart.
LONGEST_FILES = (
    "compatibility/test_check.py",
    "tracking/test_outages.py",
    "memory/test_real_training.py",
    "cli/test_demo_and_ui.py",
    "tracking/test_team_server.py",
    "memory/test_architectures.py",
    "pipeline/replicas/test_replicas.py",
    "tracking/test_spool.py",
    "microbatch/test_whole_batch.py",
    "memory/test_compiled.py",
    "tracking/test_processes.py",
    "test_package.py",
)
SITE = str(Path(__file__).parent / "support" / "site")


def _set_up_this_process_and_its_children():
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["PERFKIT_PLANNER_EFFORT"] = "0.03"  # Any plan that fits must be exact, the fastest or not.
    if "PYTEST_XDIST_WORKER" in os.environ:  # Workers fill the cores, and OpenMP's threads would spin.
        os.environ["OMP_NUM_THREADS"] = "1"

    # glibc would give freed memory back after each step, and fault it in again.
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**27))
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))

    # Hundreds of processes import perfkit, and each would compile it anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))
    sys.path.append(SITE)

    switch_less_often()


_set_up_this_process_and_its_children()


def pytest_configure(config):
    if sys.platform == "linux" and import_module("warm_start").SERVERS not in os.environ:
        servers = contextlib.ExitStack()
        servers.enter_context(import_module("warm_server").running())
        config.add_cleanup(servers.close)
        if config.getoption("numprocesses"):  # The other cores are idle while one imports torch.
            import_module("warm_server").wake("mlflow")


@pytest.fixture
def warm_start(monkeypatch):
    """`warm_start(kind)` has each Python that the test starts begin with "mlflow", "torch" or "all" loaded.

    After `warm_start("cold")`, even a writer imports all that it needs by itself.
    """
    return lambda kind: monkeypatch.setenv(import_module("warm_start").KIND, kind)


@pytest.fixture
def without_mlflow(warm_start, monkeypatch):
    """No Python that the test starts can find MLflow."""
    warm_start("torch")
    monkeypatch.setenv(import_module("warm_start").HIDES_MLFLOW, "1")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Hides what earlier files have loaded from `gc.collect`, which Lightning's tuner calls at each trial."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERFKIT_CACHE", f"{tmp_path}-cache")
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _no_tips_from_lightning():
    """xdist's main process would import torch to show them. A test's own filters come first."""
    for package in ("lightning_fabric", "lightning.fabric"):
        if loaded := sys.modules.get(f"{package}.utilities.warnings"):
            warnings.filterwarnings("ignore", category=loaded.PossibleUserWarning, append=True)


@pytest.fixture(autouse=True)
def _no_tracking_uri_stays():
    """The stock logger sets MLflow's global store, which a later test in the same process would find."""
    yield
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    if utils := sys.modules.get("mlflow.tracking._tracking_service.utils"):
        utils._tracking_uri = None


@pytest.fixture(autouse=True)
def _planner_effort(request, monkeypatch):
    if request.node.get_closest_marker("full_search"):
        monkeypatch.delenv("PERFKIT_PLANNER_EFFORT")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    return (yield) + 2  # The spare ones work while others wait out a timeout.


def pytest_collection(session):
    gc.disable()  # Importing torch, Lightning and MLflow makes millions of objects and no garbage.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the files: the longest, then the others that have slow tests, then the quick ones."""
    ranks = {item.path: len(LONGEST_FILES) for item in items if item.get_closest_marker("slow")}
    for rank, name in enumerate(LONGEST_FILES):
        if (path := Path(__file__).parent / name) in ranks:
            ranks[path] = rank
    items.sort(key=lambda item: ranks.get(item.path, len(LONGEST_FILES) + 1))


def pytest_collection_finish(session):
    import_module("tests.support.lookup_caches").cache_lookups()
    gc.freeze()
    gc.set_threshold(50_000)  # as in tests/support/preloaded.py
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
