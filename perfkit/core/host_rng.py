"""Reads and sets the states of Python's and NumPy's global generators, quickly enough for every step.

Each library takes 20 to 50 µs to hand out its 624 words, and most steps draw from neither. So a state is read
again only once the generator's own memory has changed. That memory is only compared, never interpreted.
"""

from __future__ import annotations

import ctypes
import pickle
import random
from typing import Any

import numpy as np

HostState = bytes  # It compares with `==`, and pickles.

_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.get_state.__self__  # type: ignore[attr-defined]


def _memory_of(item: object) -> Any:
    """Returns a live view of the fields of an object that is written in C, without its reference count."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(item).__basicsize__ - header)).from_address(id(item) + header)


class _Reader:
    """Keeps the last state that it has read, with the memory that the generators had then."""

    def __init__(self) -> None:
        self._pythons, self._numpys = _memory_of(_PYTHONS), _memory_of(_NUMPYS)
        self._bits: Any = None
        self._last: tuple[Any, HostState] = None, b""

    def read(self) -> HostState:
        if (bits := np.random.get_bit_generator()) is not self._bits:  # type: ignore[attr-defined]
            self._bits, self._words = bits, _memory_of(bits)
        memory = self._pythons.raw, _PYTHONS.gauss_next, self._numpys.raw, self._words.raw
        known, state = self._last
        # Another kind of bit generator may keep its state elsewhere.
        if memory != known or type(bits) is not np.random.MT19937:
            state = pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
            self._last = memory, state
        return state


host_state = _Reader().read


def set_host_state(state: HostState) -> None:
    if state != host_state():
        pythons, numpys = pickle.loads(state)
        random.setstate(pythons)
        np.random.set_state(numpys)
