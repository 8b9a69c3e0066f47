"""What perfkit assumes of C++ extensions."""

from __future__ import annotations

import types
from importlib.util import find_spec

from perfkit._torch import extensions


def check_built_extensions_are_listed() -> None:
    if find_spec("setuptools") is None:  # Then torch can build none.
        return
    from torch.utils import cpp_extension

    entries, name = cpp_extension.JIT_EXTENSION_VERSIONER.entries, "perfkit_contract"
    entries[name] = types.SimpleNamespace(version=2)  # as `load` leaves it after two rebuilds
    try:
        assert f"{name}_v2" in extensions.extension_names()
    finally:
        del entries[name]
