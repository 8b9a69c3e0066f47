"""Batch normalisation with the statistics of the whole batch. torch's SyncBatchNorm needs a GPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from perfkit.core.source_lines import refuse_call
from perfkit.distributed.group import Group
from perfkit.formats.parallel_plan import shard_range
from perfkit.layer_parallel.runtime.exchange import all_gather
from perfkit.layer_parallel.runtime.layouts import Partition

Running = tuple[Tensor | None, Tensor | None]


class _SharedBatchNorm(torch.autograd.Function):
    """Batch norm from the native kernels, with one small all-gather in forward and one in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running: Running,
        momentum: float,
        eps: float,
        group: Any,
    ) -> Tensor:
        own = weight.new_zeros(3, len(weight))  # mean, variance, count
        if count := x.numel() // len(weight):
            # At a momentum of 0, the running statistics given only set the precision.
            own[0], own[1] = torch.batch_norm_update_stats(x, own[0], own[1], 0.0)
            own[2] = count
        means, variances, counts = all_gather(own, group).unbind(1)
        total = counts.sum(0)
        if count < 2 and total[0] < 2:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        shares = counts / total
        mean = (means * shares).sum(0)
        variance = ((means - mean).square_().add_(variances) * shares).sum(0)
        for buffer, value in zip(running, (mean, variance * total / (total - 1)), strict=True):
            if buffer is not None:
                buffer.data.lerp_(value.to(buffer.dtype), momentum)
        ctx.save_for_backward(x, weight)
        ctx.found = mean, variance, total, eps, group
        if not count:
            return torch.empty_like(x)
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise refuse_call(
                "LayerParallelStrategy cannot take a second derivative through BatchNorm "
                "(create_graph=True). Use GroupNorm there, or another strategy."
            )
        (x, weight), (mean, variance, total, eps, group) = ctx.saved_tensors, ctx.found
        inverse_deviation, sums = (variance + eps).rsqrt_(), [torch.zeros_like(mean)] * 2
        if x.numel():
            sums = torch.ops.aten.native_batch_norm_backward(
                gradient, x, weight, None, None, mean, inverse_deviation, True, eps, [False, True, True]
            )[1:]
        if not ctx.needs_input_grad[0]:
            return None, *sums, *[None] * 4
        # dx = scale * (dy - mean(dy) - x̂ * mean(dy * x̂)), whose last two terms are a batch norm of x.
        scale = weight * inverse_deviation
        slope, offset = all_gather(torch.stack(sums), group).sum(0) * (-scale / total)
        if not x.numel():
            return torch.empty_like(x), *sums, *[None] * 4
        of_x = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0.0, eps)[0]
        return of_x.addcmul_(gradient, scale.view(-1, *[1] * (x.dim() - 2))), *sums, *[None] * 4


def shared_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    momentum: float,
    eps: float,
    group: Any,
) -> Tensor:
    """Normalises `x` with the statistics of all the ranks in a process group."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
    bias = torch.zeros_like(weight) if bias is None else bias.to(dtype)
    return _SharedBatchNorm.apply(x, weight, bias, running, momentum, eps, group)


class RunningStatistics:
    """BatchNorm's running statistics that only some ranks have updated, until `share` sends them to all."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._pending: dict[int, tuple[Tensor, Partition]] = {}

    def before_use(self, running: Running, partition: Partition) -> None:
        if any(self._pending.get(id(buffer), (None, partition))[1] != partition for buffer in running):
            self.share()

    def updated(self, running: Running, partition: Partition) -> None:
        if partition.dim == 1 or len(partition.ranks) < self._group.size:
            self._pending |= {id(buffer): (buffer, partition) for buffer in running if buffer is not None}

    def share(self) -> None:
        pending, self._pending, rank = list(self._pending.values()), {}, self._group.rank
        if not pending:
            return
        sizes = [len(buffer) for buffer, _ in pending]
        flat = pending[0][0].new_zeros(sum(sizes), dtype=torch.float64)
        for (buffer, partition), part in zip(pending, flat.split(sizes), strict=True):
            owners = partition.ranks if partition.dim == 1 else partition.ranks[:1]
            if rank in owners:
                own = slice(*shard_range(len(buffer), len(owners), rank - owners.start))
                part[own] = buffer[own]
        dist.all_reduce(flat, group=self._group.form_group(range(self._group.size), "activations"))
        for (buffer, _), part in zip(pending, flat.split(sizes), strict=True):
            buffer.data.copy_(part)  # Autograd has saved it, and would object to a write that it sees.
