"""Process groups, and the few collectives that splits are built on."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit._torch.distributed import begin_all_to_all, wait_for, world_timeout
from perfkit.distributed.process_groups import disconnect, end_groups

# Each has groups of its own, so that a small, urgent message never waits behind a bucket of gradients.
Purpose = Literal["activations", "gradients", "weights", "host", "measurements"]
_ON_HOSTS = ("host", "measurements")  # over gloo, so that no device waits

_groups: dict[tuple[tuple[int, ...], Purpose], Any] = {}
_world: list[Any] = [None]
_POLL_S = 0.002


def group_of(ranks: Iterable[int], purpose: Purpose) -> Any:
    """Every rank asks for it, member or not, and in the same order. It lasts as long as the world does."""
    if _world[0] is not dist.group.WORLD:
        _groups.clear()
        _world[0] = dist.group.WORLD
    key = tuple(ranks), purpose
    if key not in _groups:
        _groups[key] = dist.new_group(
            list(key[0]), world_timeout(), backend="gloo" if purpose in _ON_HOSTS else None
        )
    return _groups[key]


def runs_on_devices() -> bool:
    """Whether collectives are kernels, as NCCL's are. All ranks must launch those in one order."""
    return dist.get_backend() != "gloo"


def end_groups_after_failure() -> None:
    """They may hold unmatched collectives, for which the next fit or the process's exit would wait."""
    groups = list(_groups.values()) if _world[0] is dist.group.WORLD else []
    _groups.clear()
    for group in groups:
        if isinstance(group, dist.ProcessGroup) and dist.get_backend(group) == "gloo":
            disconnect(group)
    end_groups(groups, after_failure=True)


def everyone(purpose: Purpose) -> Any:
    return group_of(range(dist.get_world_size()), purpose)


def all_to_all(outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    return wait_for(begin_all_to_all(outgoing, sent, received, group))


def begin_stacking(tensor: Tensor, group: Any) -> Callable[[], Tensor]:
    """Sends at once. The function that it returns waits for what `stacked` gives."""
    sizes = [tensor.numel()] * group.size()
    incoming = begin_all_to_all(tensor.reshape(-1).repeat(len(sizes)), sizes, sizes, group)
    return lambda: wait_for(incoming).view(-1, *tensor.shape)


def stacked(tensor: Tensor, group: Any) -> Tensor:
    """Each member's tensor, in one round of messages where a ring would take several."""
    return begin_stacking(tensor, group)()


def numbers_of_all(numbers: Sequence[int]) -> list[list[int]]:
    """Each rank's numbers. They travel between the hosts, so no device is waited for."""
    return stacked(torch.tensor(numbers, dtype=torch.int64, device="cpu"), everyone("host")).tolist()


def everyone_comes(meeting: str, seconds: float) -> bool:
    """Whether all ranks make this call in time. All get the same answer, and none is left in a collective."""
    store, deadline = everyone("host").get_group_store(), time.monotonic() + seconds
    arrived = store.add(f"{meeting}/arrived", 1)
    while arrived < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        arrived = store.add(f"{meeting}/arrived", 0)
    verdict = "yes" if arrived == dist.get_world_size() else "no"
    return store.compare_set(f"{meeting}/verdict", "", verdict) == b"yes"
