"""Medians with intervals, from a sample of bounded size."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
_BLOCKS = 10
LEAST_VALUES = 3  # for a median's interval
_OUTLIER_MADS = 4.5  # Three standard deviations of normal noise.
_MEDIAN_ERROR = 1.25  # The standard error of a median, over that of a mean.


class Reservoir(Generic[Item]):
    """A uniform sample of all that was added. It draws from a generator of its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._items: list[tuple[int, Item]] = []
        self._random = random.Random(0)
        self.count = 0

    def add(self, item: Item) -> None:
        if self.count < self._size:
            self._items.append((self.count, item))
        elif (slot := int(self._random.random() * (self.count + 1))) < self._size:
            self._items[slot] = self.count, item
        self.count += 1

    def in_order(self) -> list[Item]:
        return [item for _, item in sorted(self._items, key=lambda entry: entry[0])]


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for the median of values in time order; None for fewer than three.

    Neighbouring steps are slow together, so the spread is taken between blocks of them. A few
    slow steps barely move the median, so they must not widen its interval either.
    """
    from scipy.special import stdtrit

    if len(values) < LEAST_VALUES:
        return None
    blocks = [np.median(block) for block in np.array_split(np.asarray(values), min(len(values), _BLOCKS))]
    spread = np.std(_winsorized(np.array(blocks)), ddof=1)
    if len(values) < 3 * _BLOCKS:  # The median of one or two values is their mean.
        spread *= _MEDIAN_ERROR
    half = float(stdtrit(len(blocks) - 1, 0.975) * spread) / math.sqrt(len(blocks))
    median, least = float(np.median(values)), float(min(values))
    if least < 0 or median == 0:
        return median - half, median + half
    # A time is positive, so a wide interval is mirrored on a log scale.
    return max(median - half, min(least, median / (1 + half / median))), median + half


def _winsorized(values: np.ndarray) -> np.ndarray:
    """The values with their outliers pulled in. A third or more on one side are no outliers."""
    ordered, most, centre = np.sort(values), (len(values) - 1) // 3, np.median(values)
    reach = _OUTLIER_MADS * np.median(np.abs(values - centre))
    return np.clip(values, min(centre - reach, ordered[most]), max(centre + reach, ordered[-1 - most]))


def last_value_interval(values: Sequence[float], last: float) -> tuple[float, float] | None:
    """A 95% interval around the last of values in time order, from their scatter about their trend."""
    if len(values) < 5 or not np.isfinite([*values, last]).all() or np.abs(values).max() > 1e150:
        return None
    from scipy.special import stdtrit

    at = np.arange(len(values))
    residuals = values - np.polyval(np.polyfit(at, values, 1), at)
    half = float(stdtrit(len(values) - 2, 0.975) * np.std(residuals, ddof=2))
    return last - half, last + half
