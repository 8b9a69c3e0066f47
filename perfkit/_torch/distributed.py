"""The internals of `torch.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit._torch.release import private
from perfkit.patches import Patches

default_store = private("torch.distributed.distributed_c10d:_get_default_store")
abort_group = private("torch.distributed.distributed_c10d:_abort_process_group")
broadcast_coalesced = private("torch.distributed:_broadcast_coalesced")
sync_module_states = private("torch.distributed.utils:_sync_module_states")
verify_parameter_shapes = private("torch.distributed.utils:_verify_param_shape_across_processes")

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
# Every collective ends in one of these methods of the process group. Releases differ in which they have.
_COLLECTIVE_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "send", "recv", "recv_anysource"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("_allgather_base", "allgather_into_tensor_coalesced", "gather", "gather_single", "gather_into_tensor"),
    *("scatter", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)


def collective_methods() -> list[str]:
    return [name for name in _COLLECTIVE_METHODS if hasattr(dist.ProcessGroup, name)]


def registered_groups() -> list[Any]:
    """Returns every process group that this rank is a member of."""
    return list(dist.distributed_c10d._world.pg_map)


def world_timeout() -> timedelta:
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def loopback_group(store: dist.Store, size: int, rank: int) -> Any:
    """A gloo group on this machine alone, which needs no `init_process_group`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


def begin_all_to_all(outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    """Starts an all-to-all, without torch's lazy wrapper, which costs more than a small message does."""
    return torch.ops._c10d_functional.all_to_all_single(outgoing, received, sent, group.group_name)


def wait_for(incoming: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(incoming)


def hide_collectives_from_modes(patches: Patches, is_hidden: Callable[[], bool]) -> None:
    """While `is_hidden`, a function mode sees the ops within a collective, and not the collective as one."""

    def has_torch_function(original: Callable[[Any], bool], operands: Any) -> bool:
        return not is_hidden() and original(operands)

    if hasattr(dist.distributed_c10d, "has_torch_function"):  # Older releases never show them.
        patches.wrap(dist.distributed_c10d, "has_torch_function", has_torch_function)


@contextmanager
def as_default_group(group: Any) -> Iterator[None]:
    """`get_rank`, `get_world_size` and every collective that names no group take this one for the world."""
    before, dist.group.WORLD = dist.group.WORLD, group
    try:
        yield
    finally:
        dist.group.WORLD = before
