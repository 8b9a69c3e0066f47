"""Ends process groups without hanging."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from perfkit._torch.distributed import abort_group


def end_groups(groups: Sequence[Any], after_failure: bool) -> None:
    """`groups` are in the order of their creation, and may include those that this rank is no member of.

    Ending an NCCL group is collective, so all ranks go in one order. It also waits for pending messages,
    which a failure may have left unmatched, so then the group is aborted.
    """
    for group in reversed(groups):
        if isinstance(group, dist.ProcessGroup) and dist.is_initialized():
            if after_failure and dist.get_backend(group) != "gloo":
                abort_group(group)
            else:
                dist.destroy_process_group(group)
