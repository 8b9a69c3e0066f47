"""Brings a callback's results from rank 0 back to the process that spawned the ranks.

Lightning's launcher sends that process one pickled object. The results travel in it, and go to their
callback as it is unpickled.
"""

from __future__ import annotations

import pickle
import uuid
import weakref
from typing import Any, ClassVar

from perfkit.patches import Patches

_callbacks: weakref.WeakValueDictionary[str, ReturnsResults] = weakref.WeakValueDictionary()


class ReturnsResults:
    """A callback whose `_returned` attributes come back. Its `setup` calls `_return_results`."""

    _returned: ClassVar[tuple[str, ...]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        callback = super().__new__(cls)
        vars(callback)["_token"] = token = uuid.uuid4().hex
        _callbacks[token] = callback
        return callback

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy within the process gets results of its own. A spawned rank's stands for the original."""
        is_copy = state.get("_token") in _callbacks
        vars(self).update(state | ({"_token": vars(self)["_token"]} if is_copy else {}))
        _callbacks[vars(self)["_token"]] = self

    def _return_results(self, trainer: Any) -> None:
        def with_results(original: Any, *args: Any) -> dict[str, Any]:
            token, values = vars(self)["_token"], {name: getattr(self, name) for name in self._returned}
            return original(*args) | {f"perfkit {token}": _Results(token, values)}

        if hasattr(launcher := trainer.strategy.launcher, "get_extra_results"):
            Patches().wrap(launcher, "get_extra_results", with_results)  # until this rank ends


class _Results:
    """A callback's results, which go to the original callback as they are unpickled."""

    def __init__(self, token: str, values: dict[str, Any]) -> None:
        self._token, self._values = token, pickle.dumps(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, (self._token, self._values)


def _deliver(token: str, values: bytes) -> None:
    if (callback := _callbacks.get(token)) is not None:
        vars(callback).update(pickle.loads(values))
