"""Base classes from whichever of `pytorch_lightning` and `lightning.pytorch` are installed."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

PACKAGES = tuple(
    name for name in ("pytorch_lightning", "lightning.pytorch") if find_spec(name.partition(".")[0])
)


def from_each_package(module: str, name: str) -> tuple[Any, ...]:
    """The class `name` of `module`, such as "loggers", once for each installed package."""
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in PACKAGES)


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(*from_each_package("callbacks", "Callback")):
        """A callback that either package's trainer accepts."""
