"""Checks that all ranks are at the same place in the model's code, before they exchange anything for it.

Collectives pair up by their order alone. Ranks that took different paths would hang, or mix two layers.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from perfkit.distributed.groups import everyone
from perfkit.errors import PerfkitError

MOST_NUMBERS = 5
WAIT_S = 60.0
_REMEDY = (
    "Under a split, every rank must run the same layers and read the same activations. Do it on every "
    'rank, or give those modules "sample".'
)


def check_ranks_in_sync(doing: str, numbers: Sequence[int] = (), *, patient: bool = False) -> list[list[int]]:
    """Each rank's numbers. Be `patient` where another rank may still be loading its batch."""
    group, rank = everyone("host"), dist.get_rank()
    own = [checksum(doing), *numbers, *[0] * (MOST_NUMBERS - len(numbers))]
    outgoing = torch.tensor([own] * group.size(), dtype=torch.int64, device="cpu")
    incoming, options = torch.empty_like(outgoing), dist.AllToAllOptions()
    if not patient:
        options.timeout = timedelta(seconds=WAIT_S)
    try:
        group.alltoall_base(incoming, outgoing, [], [], options).wait()
    except RuntimeError as error:
        raise PerfkitError(
            f"Rank {rank} {doing}, and the others have failed or are elsewhere. {_REMEDY}"
        ) from error
    answers = incoming.tolist()
    if any(answer[0] != own[0] for answer in answers):
        raise divergence_error(doing)
    return [answer[1 : 1 + len(numbers)] for answer in answers]


def checksum(text: str) -> int:
    """Python's own hash of a string differs from one process to the next."""
    return zlib.crc32(text.encode(errors="replace"))


def from_everyone(item: Any) -> list[Any]:
    items: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(items, item, group=everyone("host"))
    return items


def divergence_error(doing: str) -> PerfkitError:
    """Every rank calls it."""
    first, *others = from_everyone(doing)
    rank, other = next((rank, other) for rank, other in enumerate(others, start=1) if other != first)
    return PerfkitError(f"Rank 0 {first}, where rank {rank} {other}. {_REMEDY}")
