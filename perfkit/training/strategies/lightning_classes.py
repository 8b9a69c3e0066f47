"""Tells Lightning's own classes and hooks from the user's, in either package and without importing any."""

from __future__ import annotations


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("lightning", "pytorch_lightning")


def lightning_classes(item: object) -> set[str]:
    """The names of those that it is an instance of."""
    return {kind.__name__ for kind in type(item).__mro__ if _is_lightnings(kind)}


def overrides(kind: type, hook: str) -> bool:
    """Whether the hook is defined outside Lightning."""
    return not _is_lightnings(next(base for base in kind.__mro__ if hook in vars(base)))
