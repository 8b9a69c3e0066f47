"""Lets ranks succeed or fail together, so that none is left waiting in a collective."""

from __future__ import annotations

import pickle
import time
import traceback
from collections.abc import Callable
from typing import TypeVar, cast

import torch.distributed as dist

from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError

Result = TypeVar("Result")
_POLL_S = 0.002


class FailedOnAllRanks(PerfkitError):
    """A failure that every rank raises at the same point. Its `__cause__` is the lowest rank's error."""


def run_on_all_ranks(group: Group, action: Callable[[], Result]) -> list[Result]:
    """Returns each rank's result, or raises on all if any fails. `action` must run no collective."""
    result, error = None, None
    try:
        result = action()
    except Exception as raised:
        error = portable_error(raised, group.global_rank(group.rank))
    results, errors = zip(*group.all_gather_object((result, error)), strict=True)
    if (first := next((error for error in errors if error is not None), None)) is not None:
        raise FailedOnAllRanks(f"{type(first).__name__}: {first}") from first
    return list(results)


def run_on_rank_0(group: Group, action: Callable[[], Result]) -> Result:
    """Returns the result of the group's first rank on all, or raises on all if it fails."""
    return cast(Result, run_on_all_ranks(group, lambda: action() if group.rank == 0 else None)[0])


def portable_error(error: BaseException, rank: int) -> BaseException:
    """Returns a picklable copy of the error, with a note of the rank and the place where it was raised."""
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = PerfkitError(f"{type(error).__name__}: {error}")
    twin.add_note(f"It was raised on rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__)[-4:])}")
    return twin


def all_ranks_arrive(store: dist.Store, name: str, ranks: int, seconds: float) -> bool:
    """Whether all ranks make this call, with a `name` that is new, within `seconds`. All get one answer.

    It goes through the store, so it works while other ranks are inside a collective.
    """
    deadline, arrived = time.monotonic() + seconds, store.add(f"{name}/arrived", 1)
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        arrived = store.add(f"{name}/arrived", 0)
    return store.compare_set(f"{name}/verdict", "", "yes" if arrived == ranks else "no") == b"yes"
