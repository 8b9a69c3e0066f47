"""Cuts a step that only runs forward: along the ranks that hold its weights, or so as to balance its time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

from perfkit.pipeline.planning.call_sequence import CallSequence, ModuleCall, StageLayout

Holders = Mapping[str, tuple[int, ...]]  # ranks, by weight
_MOST_LAPS = 4  # of the ranks, as by a model that is called several times
_MOST_PER_RANK = 8  # micro-batches


def starts_along(calls: CallSequence, holders: Holders, ranks: int) -> list[int] | None:
    """Returns where stages 1, 2 and so on must begin for each to hold what it reads, or None if none do."""
    positions, starts = calls.positions, list[int]()

    def holds(stage: int, at: int) -> bool:
        return all(stage % ranks in holders[name] for name in positions[at].reads if name in holders)

    for at in range(len(positions)):
        while not holds(len(starts), at):
            # The cut comes here, or else at the last place from which the next rank can take over.
            cut = at
            while positions[cut].why_no_cut and cut > max(starts, default=0):
                cut -= 1
            is_stuck = positions[cut].why_no_cut or not all(holds(len(starts) + 1, p) for p in range(cut, at))
            if is_stuck or len(starts) + 1 >= _MOST_LAPS * ranks:
                return None
            starts.append(cut)
    return starts + [len(positions)] * (-(len(starts) + 1) % ranks)  # The last stages may be empty.


def layout_of(calls: CallSequence, starts: Sequence[int], holders: Holders) -> StageLayout:
    stages = {p.call: sum(start <= at for start in starts) for at, p in enumerate(calls.positions)}
    return StageLayout(stages, {call[0]: stage for call, stage in stages.items()}, dict(holders))


def least_times(
    positions: Sequence[ModuleCall], runs: Sequence[Sequence[float]], glue_ms: float
) -> list[float]:
    """Returns each position's time without noise. The last also gets the replay that its stage must do."""
    own = [min(times) for times in zip(*runs, strict=True)]
    least: dict[object, float] = {}
    for position, ms in zip(positions, own, strict=True):
        least[position.likeness] = min(ms, least.get(position.likeness, ms))
    # Identical blocks get one time, unless the code after one of them makes it much longer.
    alike = [least[position.likeness] for position in positions]
    times = [usual if ms < 2 * usual else ms for ms, usual in zip(own, alike, strict=True)]
    return [*times[:-1], times[-1] + glue_ms / 2]


def balanced_starts(
    calls: CallSequence, ms: Sequence[float], ranks: int, most_bytes: float
) -> list[int] | None:
    """Returns the cuts under which the slowest rank is fastest, and none holds more than `most_bytes`."""
    by_unit: dict[str, float] = {}
    for position, own in zip(calls.positions, ms, strict=True):
        by_unit[position.call[0]] = by_unit.get(position.call[0], 0.0) + own
    # A unit's later calls go to the rank that holds it.
    times = [0.0, *accumulate(0.0 if p.call[1] else by_unit[p.call[0]] for p in calls.positions)]
    sizes = [0] * (len(calls.positions) + 1)
    for name, readers in calls.readers.items():
        sizes[readers[0] + 1] += calls.weights[name].nbytes
    sizes, end = list(accumulate(sizes)), len(calls.positions)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for stage in range(ranks):
        earlier, best = best, {}
        for stop in calls.cuts.values() if stage < ranks - 1 else [end]:
            options = [
                (max(slowest, times[stop] - times[start]), [*cuts, stop])
                for start, (slowest, cuts) in earlier.items()
                if start < stop and sizes[stop] - sizes[start] <= most_bytes
            ]
            if options:
                best[stop] = min(options)
    return best[end][1][:-1] if best else None


def holders_under(calls: CallSequence, starts: Sequence[int], ranks: int) -> dict[str, tuple[int, ...]]:
    """Returns the ranks that need each weight. A unit that is called again stays on its first call's rank."""
    first: dict[str, int] = {}
    for at, position in enumerate(calls.positions):
        first.setdefault(position.call[0], sum(start <= at for start in starts) % ranks)
    return {
        name: tuple(sorted({first[calls.positions[at].call[0]] for at in readers}))
        for name, readers in calls.readers.items()
    }


def fastest_count(work_ms: float, run_ms: float, ranks: int) -> int:
    """Returns the best number of micro-batches for a batch of `work_ms`, if each costs a stage `run_ms`."""
    counts = [ranks * 2**power for power in range(_MOST_PER_RANK.bit_length())]
    return min(counts, key=lambda count: (count + ranks - 1) * (work_ms / (count * ranks) + run_ms))
