"""What perfkit assumes of `torch.distributed`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from perfkit._torch import distributed
from perfkit.patches import Patches

_TIMEOUT = timedelta(seconds=77)


@contextmanager
def one_rank() -> Iterator[Any]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=_TIMEOUT)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def check_the_world_has_a_timeout_and_a_store() -> None:
    with one_rank() as world:
        distributed.default_store().clone().set("key", "value")
        assert distributed.default_store().get("key") == b"value" and world.get_group_store().add("n", 2) == 2
        assert distributed.world_timeout() == _TIMEOUT


def check_a_group_needs_no_job() -> None:
    assert distributed.loopback_group(dist.HashStore(), 1, 0).size() == 1


def check_groups_are_registered() -> None:
    with one_rank() as world:
        group = dist.new_group()
        assert distributed.registered_groups() == [world, group]


def check_a_group_can_be_aborted() -> None:
    with one_rank():
        distributed.abort_group(group := dist.new_group())
        with suppress(ValueError):
            dist.destroy_process_group(group)
            raise AssertionError("An aborted group is still registered.")


def check_weights_and_messages_are_exchanged() -> None:
    with one_rank() as world:
        module, message = torch.nn.Linear(2, 2), torch.arange(3.0)
        distributed.verify_parameter_shapes(world, list(module.parameters()))
        distributed.sync_module_states(module, world, 2**20, 0, ())
        distributed.broadcast_coalesced(world, [message], 2**20, 0)
        assert torch.equal(
            distributed.wait_for(distributed.begin_all_to_all(message, [3], [3], world)), message
        )
    assert all(dir(getattr(torch.ops, name)) for name in distributed.COLLECTIVE_NAMESPACES)


def check_each_collective_ends_in_a_listed_method() -> None:
    patches, calls, one = Patches(), [], torch.ones(1)
    gather_in_one = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter_from_one = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    collectives: list[Any] = [
        lambda: dist.all_reduce(one),
        lambda: dist.broadcast(one, 0),
        lambda: dist.all_gather([one.clone()], one),
        lambda: gather_in_one(one.clone(), one),
        lambda: scatter_from_one(one.clone(), one),
        lambda: dist.all_to_all_single(one.clone(), one),
        lambda: dist.gather(one, [one.clone()], 0),
        dist.barrier,
    ]

    def counted(method: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(method)
        return method(*args, **kwargs)

    with one_rank():
        try:
            for name in distributed.collective_methods():
                patches.wrap(dist.ProcessGroup, name, counted)
            for collective in collectives:
                collective()
        finally:
            patches.undo()
    assert len(calls) == len(collectives)


def check_another_group_can_stand_for_the_world() -> None:
    patches, groups, seen = Patches(), [], []

    class Watch(torch.overrides.TorchFunctionMode):
        """Notes each function that it sees."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args, **kwargs or {})

    with one_rank() as world:
        group = dist.new_group()
        try:
            patches.wrap(dist.ProcessGroup, "allreduce", lambda _, used, *rest: groups.append(used))
            distributed.hide_collectives_from_modes(patches, lambda: True)
            with distributed.as_default_group(group), Watch():
                dist.all_reduce(torch.ones(1))
        finally:
            patches.undo()
        assert groups == [group] and dist.group.WORLD is world and dist.all_reduce not in seen
