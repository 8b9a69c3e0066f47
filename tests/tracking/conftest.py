import os
import socket

import pytest

from tests.support import servers
from tests.support.tracking import Gateway, WriterInProcess, ready_store


@pytest.fixture(autouse=True)
def _own_cache_and_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # The stock logger sets this variable; setting it here has it removed again after the test.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")


@pytest.fixture
def client(_work_in_an_empty_folder):
    return ready_store().client()


@pytest.fixture
def quick_writer(monkeypatch):
    monkeypatch.setattr("perfkit.tracking.supervisor.WriterProcess", WriterInProcess)


@pytest.fixture(scope="session")
def login_servers(tmp_path_factory):
    """Gives the server of an MLflow release, which all of xdist's workers share."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    folder = tmp_path_factory.getbasetemp().parent if is_worker else tmp_path_factory.getbasetemp()

    def server(release="installed"):
        try:
            return servers.shared(
                folder / f"mlflow-{release}", release, os.getppid() if is_worker else os.getpid()
            )
        except servers.NotInstallable as error:
            pytest.skip(str(error))

    return server


@pytest.fixture
def host():
    """An address on loopback at which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture
def log_in(monkeypatch):
    def log_in(user=servers.MEMBER):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user[0])
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", user[1])

    return log_in


@pytest.fixture
def gateway(server):
    """In front of the test module's own `server`."""
    with Gateway(server.port) as gateway:
        yield gateway
