"""Warnings after which training goes on."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from perfkit.errors import PerfkitWarning


def warn(message: str) -> None:
    warnings.warn(message, PerfkitWarning, stacklevel=2)


class WarnOnce:
    """Gives one warning for each topic. A message with no topic is its own."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def __call__(
        self, message: str, topic: Hashable = None, say: Callable[[str], None] | None = None
    ) -> None:
        if (topic := topic or message) not in self._topics:
            self._topics.add(topic)
            (say or warn)(message)

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._topics


@contextmanager
def warn_on_error(message: Callable[[Exception], str], say: Callable[[str], None] = warn) -> Iterator[None]:
    """Turns an exception into a warning, because a fault in measuring or logging must not end training."""
    try:
        yield
    except Exception as error:
        say(message(error))


@contextmanager
def logging_only(name: str, level: int) -> Iterator[None]:
    """Has another library's logger say only what is at least as grave as `level`."""
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
