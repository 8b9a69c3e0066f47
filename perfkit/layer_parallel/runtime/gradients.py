"""Averages each gradient over the ranks that hold its weight, in buckets, while backward goes on."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit.core.storages import leaves_under
from perfkit.distributed.group import Group
from perfkit.formats.sizes import MIB
from perfkit.layer_parallel.runtime.split_tensor import as_plain_tensors

BUCKET_BYTES = 25 * MIB


class _Bucket:
    """A flat buffer of gradients, and after them a flag for each that tells whether any rank had it."""

    def __init__(self, group: Any) -> None:
        self.group, self.nbytes = group, 0
        self.parameters: list[Tensor] = []
        self.awaited: set[int] = set()
        self.is_stale = False
        self._work: Any = None

    def send(self) -> None:
        sizes = [parameter.numel() for parameter in self.parameters]
        flat = self.parameters[0].new_empty(sum(sizes) + len(sizes))
        *self._parts, self._had = flat.split_with_sizes([*sizes, len(sizes)])
        self._had.fill_(1)
        for index, (parameter, part) in enumerate(zip(self.parameters, self._parts, strict=True)):
            if parameter.grad is None:
                part.zero_()
                self._had[index] = 0
            else:
                torch.mul(parameter.grad, 1 / self.group.size(), out=part.view(parameter.shape))
        self._work = dist.all_reduce(flat, group=self.group, async_op=True)

    def receive(self) -> None:
        self._work.wait()
        if self.is_stale:
            self.send()
            self._work.wait()
        for index, (parameter, part) in enumerate(zip(self.parameters, self._parts, strict=True)):
            if parameter.grad is not None or self._had[index]:
                mean = part.view(parameter.shape)
                parameter.grad = (
                    mean if parameter.is_contiguous() else torch.empty_like(parameter).copy_(mean)
                )


class _Queue:
    """One process group's buckets. All its ranks send them in the same order, whenever each was filled."""

    def __init__(self, group: Any) -> None:
        self._group, self._sent = group, 0
        self._buckets: list[_Bucket] = []
        self._filling: dict[torch.dtype, _Bucket] = {}
        self._places: dict[int, int] = {}

    def add(self, parameter: Tensor) -> None:
        bucket = self._filling.get(parameter.dtype)
        if bucket is None or bucket.nbytes >= BUCKET_BYTES:
            bucket = self._filling[parameter.dtype] = _Bucket(self._group)
            self._buckets.append(bucket)
        bucket.parameters.append(parameter)
        bucket.awaited.add(id(parameter))
        bucket.nbytes += parameter.nbytes
        self._places[id(parameter)] = self._buckets.index(bucket)

    def on_gradient(self, parameter: Tensor) -> None:
        place = self._places[id(parameter)]
        self._buckets[place].awaited.discard(id(parameter))
        if place < self._sent:  # Reentrant checkpoints add to a shared weight's gradient several times.
            self._buckets[place].is_stale = True
        while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
            self._send_next()

    def send_the_rest(self) -> None:
        while self._sent < len(self._buckets):
            self._send_next()

    def _send_next(self) -> None:
        with as_plain_tensors(), torch.no_grad():
            self._buckets[self._sent].send()
        self._sent += 1

    def receive(self) -> None:
        for bucket in self._buckets:
            bucket.receive()


@contextmanager
def averaging(
    group: Group,
    weights: Iterable[tuple[Tensor, Any]],
    sparse: Iterable[Tensor] = (),
    *,
    overlap: bool = True,
) -> Iterator[None]:
    """Averages the gradients of the backward pass that it surrounds.

    Each weight comes with its holders' process group, in about the order that gradients arrive.
    Without `overlap`, nothing is sent until backward has ended.
    """
    queues: dict[Any, _Queue] = {}
    hooks = []
    try:
        with as_plain_tensors():
            for parameter, holders in weights:
                if holders not in queues:
                    queues[holders] = _Queue(holders)
                queues[holders].add(parameter)
                if overlap:
                    hooks.append(parameter.register_post_accumulate_grad_hook(queues[holders].on_gradient))
        yield
    finally:
        for hook in hooks:
            hook.remove()
    with as_plain_tensors(), torch.no_grad():
        for queue in queues.values():
            queue.send_the_rest()
        for queue in queues.values():
            queue.receive()
        for parameter in sparse:
            if parameter.grad is not None:  # NCCL cannot add sparse tensors.
                mean = parameter.grad.cpu() / group.size
                dist.all_reduce(mean, group=group.objects)
                parameter.grad = mean.to(parameter.device)


def ranks_reach_the_same(group: Group, roots: Iterable[Tensor], weights: Iterable[Tensor]) -> bool:
    """Collective. Whether backward from `roots` leads to the same of the weights on every rank."""
    reached = {id(leaf) for leaf in leaves_under(roots)}
    own = zlib.crc32(bytes(id(weight) in reached for weight in weights))
    return all(numbers == [own] for numbers in group.all_gather_numbers([own]))
