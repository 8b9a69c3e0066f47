"""The installed release of torch, and the lookup of its private names."""

from __future__ import annotations

import pkgutil
from typing import Any

import torch
from packaging.version import Version

from perfkit.errors import PerfkitError

RELEASE = Version(torch.__version__).release[:2]  # A nightly counts as the release that it leads to.


def private(path: str) -> Any:
    """Looks up "module:name". If this torch lacks it, gives a class that raises when it is called.

    So a missing name breaks no import, and costs only the features that use it.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):

        class Missing:
            """Stands in for a private name that this torch lacks."""

            def __new__(cls, *args: Any, **kwargs: Any) -> Missing:
                raise PerfkitError(f"torch {torch.__version__} has no {path}, which perfkit needs.")

        return Missing
