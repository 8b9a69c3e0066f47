"""Averages one batch's gradients over the replicas, a bucket at a time, while backward goes on.

A bucket is a copy, and the gradients stay as they are until `deliver`. So a batch can still run again, and
a bucket that left before one of its gradients was whole is simply sent again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit._torch.tensors import version_of
from perfkit.distributed.mesh import Mesh
from perfkit.pipeline.replicas import world
from perfkit.pipeline.runtime.weights import StageWeight
from perfkit.pipeline.splitting import SplitStages

_FIRST_BUCKET_SHARE = 25  # The first is that much smaller, so that sending starts early.


@dataclass
class _Bucket:
    weights: list[StageWeight]
    flat: Tensor | None = None
    sending: Any = None
    marks: Sequence[tuple[int, int] | None] = ()

    def parts(self) -> list[Tensor]:
        assert self.flat is not None
        parts = self.flat.split([weight.parameter.numel() for weight in self.weights])
        return [part.view_as(weight.parameter) for part, weight in zip(parts, self.weights, strict=True)]


def _mark(weight: StageWeight) -> tuple[int, int] | None:
    gradient = weight.parameter.grad
    return None if gradient is None else (id(gradient), version_of(gradient))


class Buckets:
    """One try of one batch. A column's ranks send the same buckets in one order, as NCCL needs."""

    def __init__(
        self,
        mesh: Mesh,
        weights: Sequence[StageWeight],
        stages: SplitStages,
        earlier: Mapping[str, Tensor],
        sparse: Collection[int],
        late: set[str],
    ) -> None:
        """`earlier` has the accumulated gradients that are set aside, and `sparse` has ids of parameters.

        `late` names the weights whose gradients are known to come in several parts, and is added to.
        """
        self._mesh, self._earlier, self._late = mesh, earlier, late
        calls = stages.structure.calls
        stage_at = {at: stage for stage, span in enumerate(calls.spans(stages.split)) for at in span}
        own = range(mesh.row.rank, stages.count, mesh.row.size)
        readers = {
            w.name: [at for at in calls.readers.get(w.name, ()) if stage_at[at] in own] for w in weights
        }
        # The stages that may still add to each gradient.
        self._awaited = {name: {stage_at[at] for at in ats} or set(own) for name, ats in readers.items()}
        ordered = sorted(weights, key=lambda weight: min(readers[weight.name], default=-1))[::-1]
        self._sparse = [weight for weight in ordered if id(weight.parameter) in sparse]
        self._buckets = _in_buckets([weight for weight in ordered if id(weight.parameter) not in sparse])
        self._weights, self._sent = ordered, 0

    @contextmanager
    def last_backward(self, stage: int) -> Iterator[None]:
        """Surrounds a stage's last backward of the batch, and sends each bucket once it is full."""

        def arrived(name: str) -> None:
            self._awaited[name].discard(stage)
            self._send_full()

        with ExitStack() as hooks:
            for weight in self._weights:
                if stage in self._awaited[weight.name] and weight.name not in self._late:
                    hook = lambda _, name=weight.name: arrived(name)  # noqa: E731
                    hooks.enter_context(weight.parameter.register_post_accumulate_grad_hook(hook))
            yield
        for stages in self._awaited.values():
            stages.discard(stage)
        self._send_full()

    def _send_full(self) -> None:
        while self._sent < len(self._buckets):
            if any(self._awaited[weight.name] for weight in self._buckets[self._sent].weights):
                return
            self._send(self._buckets[self._sent])
            self._sent += 1

    def send_rest(self) -> None:
        """Also after a failure, since the other replicas have sent theirs."""
        self._awaited = {name: set() for name in self._awaited}
        self._send_full()

    def _terms(self, weight: StageWeight) -> list[Tensor]:
        # Each holder of a tied weight has all of its earlier gradient, and their results will be added up.
        earlier = self._earlier.get(weight.name) if weight.holders[0] == self._mesh.row.rank else None
        return [term for term in (weight.parameter.grad, earlier) if term is not None]

    def _send(self, bucket: _Bucket) -> None:
        column = self._mesh.column
        with column.talking(), torch.no_grad():
            parameters = [weight.parameter for weight in bucket.weights]
            bucket.flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
            for weight, part in zip(bucket.weights, bucket.parts(), strict=True):
                for term in self._terms(weight):
                    part.add_(term, alpha=1 / column.size)
            bucket.marks = [_mark(weight) for weight in bucket.weights]
            bucket.sending = dist.all_reduce(bucket.flat, group=self._mesh.for_gradients, async_op=True)

    def changed(self) -> set[str]:
        """Returns the weights whose gradients have changed since they were sent."""
        marked = (pair for bucket in self._buckets for pair in zip(bucket.weights, bucket.marks, strict=True))
        return {weight.name for weight, mark in marked if _mark(weight) != mark}

    def unused(self) -> set[str]:
        """Returns the weights that have no gradient in this replica."""
        return {w.name for w in self._weights if w.parameter.grad is None and w.name not in self._earlier}

    def wait(self) -> None:
        with self._mesh.column.talking():
            for bucket in self._buckets:
                bucket.sending.wait()

    def deliver(self, changed: Collection[str], unused: Collection[str]) -> None:
        """Puts the averages in `.grad`. `changed` are so in any replica, and `unused` in all."""
        self.wait()
        self._late.update(changed)
        for bucket in self._buckets:
            if any(weight.name in changed for weight in bucket.weights):
                self._send(bucket)
        self.wait()
        with torch.no_grad():
            for bucket in self._buckets:
                for weight, part in zip(bucket.weights, bucket.parts(), strict=True):
                    if weight.name not in unused:
                        weight.parameter.grad = _laid_out_like(weight.parameter, part)
            for weight in (weight for weight in self._sparse if weight.name not in unused):
                weight.parameter.grad = self._sparse_average(weight)
            for earlier in self._earlier.values():  # The averages include them.
                earlier.zero_()

    def _sparse_average(self, weight: StageWeight) -> Tensor:
        column, shape = self._mesh.column, weight.parameter.shape
        own = [term.to_sparse(1).coalesce() for term in self._terms(weight)]
        gathered = column.all_gather_object([(term.indices(), term.values()) for term in own])
        indices, values = zip(*(term for terms in gathered for term in terms), strict=True)
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), shape, check_invariants=False
        )
        return total.coalesce() / column.size


def _laid_out_like(parameter: Tensor, part: Tensor) -> Tensor:
    """A fused optimizer needs a gradient with its weight's strides, such as channels last."""
    return part if parameter.is_contiguous() else torch.empty_like(parameter).copy_(part)


def _in_buckets(weights: Sequence[StageWeight]) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    room = 0
    for weight in weights:
        if room <= 0 or buckets[-1].weights[0].spec.dtype != weight.spec.dtype:
            room = world.BUCKET_BYTES if buckets else world.BUCKET_BYTES // _FIRST_BUCKET_SHARE
            buckets.append(_Bucket([]))
        buckets[-1].weights.append(weight)
        room -= weight.nbytes
    return buckets
