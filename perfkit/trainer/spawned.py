"""Leads the user to the results of a callback, strategy or logger, when the trainer ran a copy of it.

Under `ddp_spawn`, Lightning's launcher sends the first process one pickled object. Rank 0's results travel
in it, and go to their owner as it is unpickled. A library that copies the trainer's arguments for each model
keeps the results apart, so there the original only points to the copy.
"""

from __future__ import annotations

import inspect
import pickle
import sys
import uuid
import weakref
from typing import Any, ClassVar, Self

from perfkit.core.source_lines import is_machinery
from perfkit.core.warn import warn
from perfkit.patches import Patches

_owners: weakref.WeakValueDictionary[str, ReturnsResults] = weakref.WeakValueDictionary()


class ReturnsResults:
    """A part of a trainer whose results reach the user. It calls `_return_results` as a stage begins.

    Its `_returned` attributes come back from spawned ranks. If a copy ran in its place, reading one of the
    `_shown` attributes gives a warning that names `last_copy`.
    """

    _returned: ClassVar[tuple[str, ...]] = ()
    _shown: ClassVar[tuple[str, ...]] = ("plan",)
    _lineage: _Lineage

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in cls._shown:
            if not isinstance(inner := inspect.getattr_static(cls, name, None), _Shown):
                setattr(cls, name, _Shown(name, inner))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        owner = super().__new__(cls)
        owner._adopt(_Lineage(uuid.uuid4().hex))
        return owner

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy within the process gets results of its own. A spawned rank's stands for the original."""
        own, given = self._lineage, state.get("_lineage", self._lineage)
        getattr(super(), "__setstate__", vars(self).update)(dict(state))
        is_copy = given.token in _owners
        self._adopt(_Lineage(own.token, (*given.originals, given.token)) if is_copy else given)

    def _adopt(self, lineage: _Lineage) -> None:
        self._lineage, _owners[lineage.token] = lineage, self

    @property
    def last_copy(self) -> Self | None:
        """The copy that a trainer last ran in this one's place, as in a library that copies its arguments."""
        return self._lineage.last_copy

    def _where_results_are(self, name: str) -> str | None:
        """Returns a sentence that leads to a copy's `name`, if only a copy has run."""
        if self.last_copy is None or self._lineage.has_run:
            return None
        return (
            f"The trainer ran a copy of this {type(self).__name__}, so the results are not here. "
            f"Read them from its .last_copy.{name}"
        )

    def _return_results(self, trainer: Any) -> None:
        def with_results(original: Any, *args: Any) -> dict[str, Any]:
            token, values = self._lineage.token, {name: getattr(self, name) for name in self._returned}
            return original(*args) | {f"perfkit {token}": _Results(token, values)}

        self._tell_originals()
        if hasattr(launcher := trainer.strategy.launcher, "get_extra_results"):
            Patches().wrap(launcher, "get_extra_results", with_results)  # until this rank ends

    def _tell_originals(self) -> None:
        self._lineage.has_run = True
        for token in self._lineage.originals:
            if (original := _owners.get(token)) is not None and original is not self:
                original._lineage.last_copy = self


class _Lineage:
    """An object's name among processes, and the names of those that it is a copy of."""

    def __init__(self, token: str, originals: tuple[str, ...] = ()) -> None:
        self.token, self.originals = token, originals
        self.has_run = False
        self.last_copy: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lineage, (self.token, self.originals)


class _Shown(property):
    """Stands before a property or a plain attribute, and warns a reader whose results lie in a copy."""

    def __init__(self, name: str, inner: Any) -> None:
        def read(owner: ReturnsResults) -> Any:
            if (where := owner._where_results_are(name)) and not is_machinery(sys._getframe(1)):
                warn(where)
            return inner.__get__(owner) if isinstance(inner, property) else vars(owner).get(name, inner)

        def write(owner: ReturnsResults, value: Any) -> None:
            inner.__set__(owner, value) if isinstance(inner, property) else vars(owner).update({name: value})

        super().__init__(read, write)
        self.__doc__ = inner.__doc__ if isinstance(inner, property) else None


class StrategyResults(ReturnsResults):
    """`ReturnsResults` for a strategy, which meets its trainer through the model."""

    def connect(self, model: Any) -> None:
        super().connect(model)  # type: ignore[misc]
        if model._trainer is not None:
            self._return_results(model.trainer)


class _Results:
    """Results from rank 0, which go to their owner as they are unpickled."""

    def __init__(self, token: str, values: dict[str, Any]) -> None:
        self._token, self._values = token, pickle.dumps(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self._token, self._values)


def _deliver(token: str, values: bytes) -> None:
    if (owner := _owners.get(token)) is not None:
        vars(owner).update(pickle.loads(values))
        owner._tell_originals()
