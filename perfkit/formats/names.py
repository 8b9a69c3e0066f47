"""Names of layers and modules: their ancestors, and the valid ones nearest to a mistyped one."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

_SHOWN = 5


def lineage(name: str, separator: str = ".") -> list[str]:
    """Returns the name, then its parent's, and so on up to the root's, which is empty."""
    names = [name]
    while names[-1]:
        names.append(names[-1].rpartition(separator)[0])
    return names


def nearest_names(name: object, valid: Iterable[str]) -> str:
    """Returns a few valid names for an error message, nearest first. One that ends in `name` leads."""
    choices, typed = list(dict.fromkeys(valid)), str(name)
    longer = [choice for choice in choices if choice.endswith((f".{typed}", f"/{typed}"))]
    close = get_close_matches(typed, choices, n=_SHOWN, cutoff=0.0)
    return ", ".join(map(repr, list(dict.fromkeys(longer + close))[:_SHOWN])) or "none"
