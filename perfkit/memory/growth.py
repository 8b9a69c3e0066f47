"""How much more memory one batch may need than another, from their shapes alone."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

Shapes = list[list[int]]
_UNKNOWN = 2.0  # for a batch with other tensors altogether


class Growth(NamedTuple):
    """How many times the memory of another batch this one may need."""

    linear: float  # of the tensor that grew most
    most: float  # if memory also goes with the square of a length, as attention's does


def growth(shapes: Shapes, earlier: Shapes) -> Growth:
    if shapes == earlier:
        return Growth(1.0, 1.0)
    if list(map(len, shapes)) != list(map(len, earlier)):
        # Such as a list of images or of targets: only their total can be compared.
        total, earlier_total = (sum(map(math.prod, batch)) for batch in (shapes, earlier))
        linear = total / earlier_total if earlier_total else _UNKNOWN
        return Growth(linear, linear * max(linear, 1.0))
    # A tensor that is a sliver of the batch, such as its labels, cannot tell how large the step is.
    pairs = [(now, then) for now, then in zip(shapes, earlier, strict=True) if now != then]
    largest = max(math.prod(shape) for shape in (*shapes, *earlier))
    pairs = [(now, then) for now, then in pairs if max(math.prod(now), math.prod(then)) * 1000 >= largest]
    linear = max((math.prod(now) / max(math.prod(then), 1) for now, then in pairs), default=1.0)
    lengths = (a / max(b, 1) for now, then in pairs for a, b in zip(now[1:], then[1:], strict=True))
    return Growth(linear, linear * max(1.0, *lengths, 1.0))


def is_covered(shapes: Shapes, earlier: Iterable[Shapes]) -> bool:
    """Whether one of the earlier batches needs at least as much memory."""
    return any(growth(shapes, each).most <= 1 for each in earlier)
