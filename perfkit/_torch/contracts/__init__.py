"""Checks of what perfkit assumes of torch's internals, with a module for each module of `_torch`.

The tests run them on each tested release, and `features.require` on any newer one.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module


def checks_of(name: str) -> list[Callable[[], None]]:
    members = vars(import_module(f"{__name__}.{name}"))
    return [member for key, member in members.items() if key.startswith("check_")]
