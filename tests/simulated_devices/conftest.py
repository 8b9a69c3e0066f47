"""A test that takes `devices` runs once on each kind of device, which its id names.

- `simulated`: backend.py.
- `minimal`: another implementation of `sim:0` to `sim:3`, which offers only what torch demands of a backend.
  It is used where there is a ../shared/sim_devices/simdev.py.
- `cuda`: the machine's GPUs and its CPU.
"""

import gc
import hashlib
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.simulated_devices import backend
from tests.simulated_devices.device_process import DeviceProcess

HERE = Path(__file__).parent
MINIMAL = HERE.parents[2] / "shared" / "sim_devices"


def _compiled_guard():
    """Returns guard.cpp as a library, or None without a compiler. It gives each device a backward thread."""
    if not (compiler := shutil.which("g++")):
        return None
    source, torch_folder = HERE / "guard.cpp", Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {torch_folder}".encode()).hexdigest()
    library = HERE / "__pycache__" / f"guard-{digest[:8]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            build = [compiler, "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished]
            build += [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(build, check=True)
            unfinished.rename(library)
    return str(library)


def _register(kind):
    if kind == "simulated":
        backend.install(_compiled_guard())
    else:
        sys.path.append(str(MINIMAL))
        import_module("simdev")


def _kind_of(item):
    return item.callspec.params.get("device_kind") if hasattr(item, "callspec") else None


def pytest_generate_tests(metafunc):
    if "devices" in metafunc.fixturenames:
        kinds = [pytest.param("simulated", marks=pytest.mark.slow)]
        if "simulated" not in metafunc.fixturenames:  # The others have no counters.
            kinds += [pytest.param("minimal", marks=pytest.mark.slow)] * MINIMAL.is_dir()
            kinds += [pytest.param("cuda", marks=pytest.mark.cuda)]
        metafunc.parametrize("device_kind", kinds)


class _InDeviceProcesses:
    """The plugin that sends each test on simulated devices to the process that has them."""

    def __init__(self):
        self._processes = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session):
        kinds = {_kind_of(item) for item in session.items} - {None, "cuda"}
        for kind in () if session.config.option.collectonly else kinds:
            session.config._tmp_path_factory.getbasetemp()  # Or the fork would empty it again.
            self._processes[kind] = DeviceProcess(session.items, partial(_register, kind))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not (process := self._processes.get(_kind_of(item))):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in process.run(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # What an earlier test left set up for this one.
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        for process in self._processes.values():
            process.close()


def pytest_configure(config):
    config.pluginmanager.register(_InDeviceProcesses())


@pytest.fixture
def devices(device_kind, monkeypatch):
    """Four devices, of which at least two differ."""
    if device_kind == "cuda":
        present = [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cpu"]
        monkeypatch.setattr("tests.support.placement.ON_CUDA", True)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return (present * 4)[:4]
    return [f"sim:{index}" for index in range(4)]


@pytest.fixture
def simulated(devices):
    """backend.py, with its counters at zero."""
    gc.collect()
    backend.memory.reset()
    backend.copies.clear()
    yield backend
    backend.memory.reset()
