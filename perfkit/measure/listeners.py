"""Lets the profiler surround the work that a memory technique moves into another phase of the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

Listener = Callable[[], AbstractContextManager[None]]


class Listeners:
    """The contexts that surround one kind of work."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []

    @contextmanager
    def adding(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def told(self, is_due: bool = True) -> Iterator[None]:
        """Surrounds the work with every listener's context."""
        with ExitStack() as contexts:
            for listener in self._listeners if is_due else ():
                contexts.enter_context(listener())
            yield


EARLY_UPDATES = Listeners()  # of weights, inside backward
REPEATED_PRODUCTS = Listeners()  # a tile of logits that has been computed before
