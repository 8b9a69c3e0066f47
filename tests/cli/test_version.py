from importlib import metadata

import perfkit
from tests.support.tracking import perfkit as command


def test_the_version_is_the_installed_one():
    assert perfkit.__version__ == metadata.version("perfkit")
    assert command("--version") == (f"perfkit {perfkit.__version__}", 0)
