"""Ends process groups without hanging, and tells when another rank has left one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from perfkit._torch.distributed import abort_group, registered_groups
from perfkit.errors import PerfkitError

_UNUSED_TAG = 2**31 - 1


class RankLost(PerfkitError):
    """The error for another rank that died or does not answer."""


def is_lost_contact(error: BaseException | None) -> bool:
    """Whether the error is a broken connection or a timeout, and so not the fault of this rank."""
    if isinstance(error, RankLost | dist.DistBackendError | dist.DistNetworkError):
        return True
    signs = ("gloo/", "Connection closed by peer", "Connection reset by peer", "Timed out waiting")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def is_timeout(error: BaseException) -> bool:
    return is_lost_contact(error) and any(sign in str(error).lower() for sign in ("timed out", "timeout"))


def disconnect(group: Any) -> None:
    """Makes a gloo group's collectives fail on all ranks, also those that wait.

    gloo has no abort, but it closes a group's connections when a receive times out.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def end_groups(groups: Sequence[Any], after_failure: bool) -> None:
    """Ends those of `groups` that this rank is still a member of. They are in the order of their creation.

    Ending an NCCL group is collective, so all ranks go in one order. Ending any group waits for pending
    messages, which a failure may have left unmatched, so then it is aborted or disconnected.
    """
    alive = registered_groups()
    for group in (group for group in reversed(groups) if group in alive):
        if after_failure and dist.get_backend(group) != "gloo":
            abort_group(group)
            continue
        if after_failure:
            disconnect(group)
        dist.destroy_process_group(group)
