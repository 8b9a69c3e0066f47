import pytest

from tests.tracking.support import ready_store


@pytest.fixture(autouse=True)
def _own_cache_and_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # The stock logger sets this variable; setting it here has it removed again after the test.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")


@pytest.fixture
def client(_work_in_an_empty_folder):
    return ready_store().client()
