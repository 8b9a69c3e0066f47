"""Parses sizes such as "6GiB" and fractions such as "40%"."""

from __future__ import annotations

import math
import re
from numbers import Real

from perfkit.errors import PerfkitError

MIB = 2**20
MAX_SIZE = 2**56
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"


def parse_size(value: object, name: str) -> int:
    """Returns bytes, from text with a unit ("6GiB", "6 gb") or from a whole number of bytes."""
    remedy = f'Give a size with its unit, such as {name}="6GiB" or "500 MB".'
    if isinstance(value, Real) and not isinstance(value, bool):
        size = _as_float(value)
        if 0 < size < 1024:  # More likely GiB or MiB than bytes.
            raise PerfkitError(f"{name}={value!r} is ambiguous. {remedy}")
    else:
        match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", str(value).strip().lower())
        if match and not match[2]:
            raise PerfkitError(f"{name}={value!r} is ambiguous. {remedy}")
        if not match or match[2] not in _UNITS:
            raise PerfkitError(f"{name}={value!r} is not a size. {remedy}")
        size = float(match[1]) * _UNITS[match[2]]
    if size > MAX_SIZE:
        raise PerfkitError(f"{name}={value!r:.60} is more than any device holds. {remedy}")
    if not size >= 1:
        raise PerfkitError(f"{name}={value!r} is not a positive size. {remedy}")
    return int(size)


def parse_share(value: object, name: str) -> float:
    """Returns a share above 0 and up to 1, from 0.4, "0.4" or "40%"."""
    remedy = f'Give a fraction above 0 and up to 1, such as {name}=0.4 or "40%".'
    if isinstance(value, Real) and not isinstance(value, bool):
        share, percent = _as_float(value), False
    elif match := re.fullmatch(rf"{_NUMBER}\s*(%?)", str(value).strip()):
        percent = bool(match[2])
        share = float(match[1]) / (100 if percent else 1)
    else:
        raise PerfkitError(f"{name}={value!r} is not a share. {remedy}")
    if share > 1 and not percent:
        raise PerfkitError(f"{name}={value!r} is ambiguous. {remedy}")
    if not 0 < share <= 1:
        raise PerfkitError(f"{name}={value!r} is out of range. {remedy}")
    return share


def _as_float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def format_size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{size:.0f} B"
