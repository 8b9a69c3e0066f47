"""Reads the plans that features keep in Lightning's checkpoints, so that a resumed fit need not plan again.

A plan that cannot be read gives a warning and a new plan. It never keeps the weights from loading.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.formats.files import Document, parse_json

Kind = TypeVar("Kind", bound=Document)
SOURCE = "The checkpoint's plan"


@contextmanager
def unless_unreadable(feature: str) -> Iterator[None]:
    """Surrounds the reading of a feature's entry."""
    try:
        yield
    except PerfkitError as error:
        warn(f"{feature} plans again. {error}")


def read_plan(kind: type[Kind], text: object) -> Kind:
    return kind.from_data(parse_json(str(text).encode(errors="replace"), SOURCE), SOURCE)


def read_entry(entry: object, version: int | None = None) -> Mapping[str, Any]:
    """Returns an entry that is a mapping, after checking its version, if it has one of its own."""
    if not isinstance(entry, Mapping):
        raise PerfkitError(f"{SOURCE} is damaged: it is a {type(entry).__name__}, and should be a mapping.")
    if entry.get("version") != version:
        raise PerfkitError(f"{SOURCE} is in a newer format than this perfkit reads. Upgrade perfkit.")
    return entry
