"""Starting points for the search: plans that recompute whole segments between narrow cuts of the graph.

Changing a value or two at a time rarely gets there, because half a segment saves nothing.
"""

from __future__ import annotations

import numpy as np

from perfkit.recompute.planning.problem import (
    END_INPUT,
    FIRST_INPUT,
    KEEP,
    NBYTES,
    ON_DEMAND,
    ONCE,
    REPLAY_MS,
    RecomputeProblem,
)

_SEGMENT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def segment_plans(problem: RecomputeProblem) -> list[np.ndarray]:
    model = problem.model(timed=False)
    nbytes = model.values[:, NBYTES]
    count = len(nbytes)
    saved_bytes = np.cumsum(nbytes * problem.saved)
    if not count or not saved_bytes[-1] or not problem.replayable.any():
        return []
    last_reader = np.arange(count)
    readers = np.repeat(np.arange(count), model.values[:, END_INPUT] - model.values[:, FIRST_INPUT])
    np.maximum.at(last_reader, model.inputs, readers)
    # What a cut just after each value would have to keep.
    crossing = np.zeros(count + 1, dtype=np.int64)
    np.add.at(crossing, np.arange(count), nbytes * problem.replayable)
    np.add.at(crossing, last_reader, -nbytes * problem.replayable)
    cut_bytes = np.cumsum(crossing)[:-1]
    ms_per_byte = model.costs[:, REPLAY_MS] / np.maximum(nbytes, 1)
    cheap = ms_per_byte <= 1.5 * np.percentile(ms_per_byte[problem.replayable], 30)
    plans = []
    for segments in (n for n in _SEGMENT_COUNTS if n <= max(2, problem.saved.sum())):
        cuts = _cuts(saved_bytes, np.where(problem.saved & problem.replayable, cut_bytes, np.inf), segments)
        is_cut = np.cumsum(np.bincount(cuts + 1, minlength=count + 1))
        kept = (is_cut[last_reader] > is_cut[:count]) | ~problem.replayable
        for held in (problem.saved, problem.saved & ~cheap):
            plans.append(np.where(kept, KEEP, np.where(held, ONCE, ON_DEMAND)).astype(np.int8))
    return plans


def _cuts(saved_bytes: np.ndarray, cut_bytes: np.ndarray, segments: int) -> np.ndarray:
    """Returns the narrowest place in the second half of each segment. Ties go to the latest."""
    length = saved_bytes[-1] / segments
    cuts, start = [], 0.0
    while start + length < saved_bytes[-1]:
        first, end = np.searchsorted(saved_bytes, [start + length / 2, start + length * 1.1], side="right")
        first = min(first, len(saved_bytes) - 1)
        window = cut_bytes[first : max(end, first + 1)]
        cuts.append(first + len(window) - 1 - int(np.argmin(window[::-1])))
        start = saved_bytes[cuts[-1]]
    return np.array(cuts, dtype=np.int64)
