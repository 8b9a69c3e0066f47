"""Process groups, and the few collectives that splits are built on."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

# Each has groups of its own, so that a small, urgent message never waits behind a bucket of gradients.
Purpose = Literal["activations", "gradients", "weights", "host"]

_functional = torch.ops._c10d_functional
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
        world: Any = dist.group.WORLD
        timeout = world._get_backend(world._device_types[0]).options._timeout
        _groups[key] = dist.new_group(list(key[0]), timeout, backend="gloo" if purpose == "host" else None)
    return _groups[key]


def everyone(purpose: Purpose) -> Any:
    return group_of(range(dist.get_world_size()), purpose)


def _begin(outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    """The functional collective, without the lazy wrapper that would cost more than a small message."""
    return _functional.all_to_all_single(outgoing, received, sent, group.group_name)


def _wait(incoming: Tensor) -> Tensor:
    return _functional.wait_tensor(incoming)


def all_to_all(outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    return _wait(_begin(outgoing, sent, received, group))


def begin_stacking(tensor: Tensor, group: Any) -> Callable[[], Tensor]:
    """Sends at once. The function that it returns waits for what `stacked` gives."""
    sizes = [tensor.numel()] * group.size()
    incoming = _begin(tensor.reshape(-1).repeat(len(sizes)), sizes, sizes, group)
    return lambda: _wait(incoming).view(-1, *tensor.shape)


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
