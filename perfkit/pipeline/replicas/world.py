"""`Replicas`: what the copies of a pipeline share, and the world as the user's step sees it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from perfkit._torch.distributed import as_default_group, broadcast_coalesced
from perfkit.distributed.group import Group
from perfkit.distributed.mesh import Mesh
from perfkit.distributed.skeleton import Spec
from perfkit.pipeline.runtime.weights import StageWeights

BUCKET_BYTES = 25 * 2**20  # as DDP's


class Answers(enum.Enum):
    """What a collective of the user's step gets from the other replicas."""

    TRUE = enum.auto()
    MADE_UP = enum.auto()  # This rank's own values, in a run that others need not make.
    NONE = enum.auto()  # A micro-batch's backward would need true ones, and there are none.


class Replicas:
    """The copies of a pipeline. With one, the step sees a world of one process."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.count, self.index = mesh.column.size, mesh.column.rank
        self.are_the_world = False  # for the trainer's `world_size` and `global_rank`
        self.answers: Answers | None = None  # None outside a batch of training
        self._job = dist.group.WORLD
        self._buffers_differ = False

    @property
    def column(self) -> Group:
        return self.mesh.column

    def reconnect(self, mesh: Mesh) -> None:
        """Takes new groups after a failure, which may have renewed the job's default group too."""
        self.mesh, self._job = mesh, dist.group.WORLD

    @contextmanager
    def as_world(self, is_so: bool = True) -> Iterator[None]:
        """The trainer and `torch.distributed` count replicas, as they count ranks under DDP."""
        before, self.are_the_world = self.are_the_world, is_so
        try:
            with as_default_group(self.mesh.for_user if is_so else self._job):
                yield
        finally:
            self.are_the_world = before

    @contextmanager
    def answering(self, answers: Answers) -> Iterator[None]:
        before, self.answers = self.answers, answers
        try:
            yield
        finally:
            self.answers = before

    def copy_first(self, weights: StageWeights) -> None:
        """Gives every replica the first one's weights and buffers, as DDP does when it starts."""
        tensors = [*weights.own(), *weights.model.buffers()] if self.count > 1 else []
        for tensor in tensors:
            data = self.column.share(None if self.index else tensor.data, Spec.of(tensor), 0)
            if self.index:
                tensor.data.copy_(data)

    def renew_buffers(self, model: nn.Module, *, again: bool) -> None:
        """Takes the first replica's buffers where DDP would: before a forward that follows an update."""
        if self._buffers_differ and self.count > 1 and (buffers := list(model.buffers())):
            with self.column.talking(), torch.no_grad():
                for on_host, over in ((True, self.column.objects), (False, self.column.tensors)):
                    if some := [buffer.data for buffer in buffers if buffer.is_cpu == on_host]:
                        broadcast_coalesced(over, some, BUCKET_BYTES, 0)
        self._buffers_differ = again


class MetricGather:
    """A torchmetrics `dist_sync_fn` that gathers over the replicas. Unlike a group, it can be copied."""

    replicas: Replicas | None = None  # of the running trainer

    def __init__(self, users: Callable[..., list[Tensor]] | None) -> None:
        self._users = users

    def __call__(self, state: Tensor, group: Any = None) -> list[Tensor]:
        from torchmetrics.utilities.distributed import gather_all_tensors

        gather, replicas = self._users or gather_all_tensors, MetricGather.replicas
        if replicas is None:
            return gather(state, group=group)
        with replicas.as_world():
            return gather(state, group=group)
