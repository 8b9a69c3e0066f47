"""Checks that all ranks are at the same place in the model's code, before they exchange anything for it.

Collectives pair up by their order alone. Ranks that took different paths would hang, or mix two layers.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from perfkit.core.source_lines import refuse_call
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError

MOST_NUMBERS = 5
WAIT_S = 60.0
_REMEDY = (
    "LayerParallelStrategy needs every rank to run the same layers and read the same activations. Do this on "
    'every rank, or split those modules by "sample".'
)


def check_ranks_in_sync(
    group: Group, doing: str, numbers: Sequence[int] = (), *, may_be_loading: bool = False
) -> list[list[int]]:
    """Returns each rank's numbers, or raises unless all are `doing` the same.

    Where another rank `may_be_loading` its batch, the whole timeout applies, not `WAIT_S`.
    """
    own = [checksum(doing), *numbers, *[0] * (MOST_NUMBERS - len(numbers))]
    try:
        answers = group.all_gather_numbers(own, None if may_be_loading else WAIT_S)
    except RuntimeError as error:
        raise refuse_call(
            f"Rank {group.rank} {doing}, and the others have failed or are elsewhere in the step. {_REMEDY}"
        ) from error
    if any(answer[0] != own[0] for answer in answers):
        raise divergence_error(group, doing)
    return [answer[1 : 1 + len(numbers)] for answer in answers]


def checksum(text: str) -> int:
    """Returns a hash that is the same in every process, which Python's own is not."""
    return zlib.crc32(text.encode(errors="replace"))


def divergence_error(group: Group, doing: str) -> PerfkitError:
    """Collective. Returns an error that says what rank 0 and the first rank that differs were doing."""
    first, *others = group.all_gather_object(doing)
    rank, other = next((rank, other) for rank, other in enumerate(others, start=1) if other != first)
    return refuse_call(f"Rank 0 {first}, where rank {rank} {other}. {_REMEDY}")
