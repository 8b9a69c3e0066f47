"""One weight of which each rank holds only the shard that it computes with, as a DTensor would."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from perfkit._torch.transforms import outside_transforms
from perfkit.distributed.group import Group
from perfkit.formats.parallel_plan import Split, shard_range
from perfkit.layer_parallel.runtime.split_tensor import as_plain_tensors
from perfkit.layer_parallel.runtime.weight_guard import guard, unguard

_SHARDED_DIMS = {"filter": 0, "channel": 1}


def slice_for(rank: int, whole: Tensor, split: Split) -> Tensor:
    """Returns a view of a rank's shard, which is empty if the split leaves that rank out."""
    dim = _SHARDED_DIMS.get(split.by)
    if rank not in split.ranks:
        return whole[:0]
    if dim is None:
        return whole
    start, stop = shard_range(whole.shape[dim], split.devices, rank - split.first)
    return whole.narrow(dim, start, stop - start)


def is_on_every_rank(split: Split, ranks: int) -> bool:
    return split.by not in _SHARDED_DIMS and split.devices == ranks


def _moments(parameter: Tensor, optimizers: Iterable[Optimizer]) -> list[tuple[dict[str, Any], str]]:
    """Returns the entries of optimizer state that have the parameter's shape."""
    return [
        (state, key)
        for state in (optimizer.state.get(parameter, {}) for optimizer in optimizers)
        for key, value in sorted(state.items())
        if isinstance(value, Tensor) and value.shape == parameter.shape
    ]


def host_copies(parameter: Tensor, optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Returns copies of this rank's shard of a weight and its optimizer state, for `join_copies`."""
    with as_plain_tensors():
        tensors = [parameter, *(state[key] for state, key in _moments(parameter, optimizers))]
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


class WeightShard:
    """This rank's shard of a parameter, with its gradient and optimizer state.

    The parameter stays the same Python object, whether it is sharded or whole.
    """

    def __init__(
        self,
        group: Group,
        name: str,
        parameter: nn.Parameter,
        split: Split,
        on_read: Callable[[WeightShard, Tensor], Tensor],
    ) -> None:
        self.name, self.parameter, self.split, self._on_read = name, parameter, split, on_read
        self.whole_meta = torch.empty_like(parameter, device="meta")
        self.is_in_graph = False
        dim = _SHARDED_DIMS.get(split.by)
        self.replicas = split.ranks if dim is None else range(group.rank, group.rank + 1)
        self._placement = Replicate() if dim is None else Shard(dim)
        self._group = group
        self._holders = group.form_group(split.ranks, "weights")
        self.gradient_group = group.form_group(split.ranks, "gradients") if len(self.replicas) > 1 else None

    def whole_for_reader(self, part: Tensor) -> Tensor:
        with outside_transforms():
            return self._on_read(self, part)

    def use(self) -> Tensor:
        self.is_in_graph = True
        return _Used.apply(self.parameter, len(self.replicas) / self._group.size)

    def gathered(self, part: Tensor, *, is_gradient: bool = False) -> Tensor:
        """Collective. Returns a copy of the whole. Replicas' gradients may still differ, and are averaged."""
        with as_plain_tensors(), torch.no_grad():
            whole = torch.empty_like(self.whole_meta, dtype=part.dtype, device=part.device)
            if self._group.rank in self.split.ranks:
                mesh = DeviceMesh.from_group(self._holders, part.device.type)
                local = part.detach().clone(memory_format=torch.contiguous_format)
                if is_gradient and len(self.replicas) > 1:
                    dist.all_reduce(local.div_(len(self.replicas)), group=self._holders)
                strides = torch.empty(whole.shape, device="meta").stride()
                distributed = DTensor.from_local(
                    local, mesh, [self._placement], shape=whole.shape, stride=strides
                )
                whole.copy_(distributed.full_tensor())
            if self.split.devices < self._group.size:
                flat = whole.as_strided((whole.numel(),), (1,))
                all_ranks = self._group.form_group(range(self._group.size), "weights")
                dist.broadcast(flat, self._group.global_rank(self.split.first), all_ranks)
        return whole

    def differentiably_gathered(self) -> Tensor:
        return _Gathered.apply(self.parameter, self._group, self)

    def shard_in_place(self, optimizers: Iterable[Optimizer]) -> None:
        self._change(optimizers, lambda whole, _: slice_for(self._group.rank, whole, self.split).clone())
        self.guard()

    def join(self, optimizers: Iterable[Optimizer]) -> None:
        self._change(optimizers, lambda part, is_gradient: self.gathered(part, is_gradient=is_gradient))

    def join_copies(self, optimizers: Iterable[Optimizer], of_ranks: list[list[Tensor]]) -> None:
        """Makes it whole from each rank's `host_copies`, some of which may be whole already."""
        columns = zip(*of_ranks, strict=False)

        def joined(own: Tensor, _: bool) -> Tensor:
            whole = torch.empty_like(self.whole_meta, dtype=own.dtype, device=own.device)
            for rank, part in enumerate(next(columns)):
                (whole if part.shape == whole.shape else slice_for(rank, whole, self.split)).copy_(part)
            return whole

        self._change(optimizers, joined)

    def join_alone(self, optimizers: Iterable[Optimizer]) -> None:
        """Restores the whole shape, with NaN for the shards that other ranks hold."""

        def padded(part: Tensor, _: bool) -> Tensor:
            whole = torch.full_like(self.whole_meta, torch.nan, dtype=part.dtype, device=part.device)
            slice_for(self._group.rank, whole, self.split).copy_(part)
            return whole

        self._change(optimizers, padded)

    def guard(self) -> None:
        guard(self.parameter, self)

    def unguard(self) -> None:
        unguard(self.parameter)
        unguard(self.parameter.grad)

    def _change(self, optimizers: Iterable[Optimizer], change: Callable[[Tensor, bool], Tensor]) -> None:
        parameter = self.parameter
        with as_plain_tensors(), torch.inference_mode(False), torch.no_grad():
            self.unguard()
            gradient, data = parameter.grad, change(parameter.data, False)
            changed = None if gradient is None else change(gradient, True)
            moments = [
                (state, key, change(state[key], False)) for state, key in _moments(parameter, optimizers)
            ]
            # Only a change of type makes autograd forget the shape that an earlier step's graph had.
            parameter.grad = None
            parameter.data = data.new_empty(0, dtype=torch.half if data.dtype != torch.half else torch.float)
            parameter.data = data
            if gradient is not None and changed is not None:
                gradient.data = changed
                parameter.grad = gradient
            for state, key, value in moments:
                state[key] = value


class _Used(torch.autograd.Function):
    """Scales a shard's gradient from that of the sum of the ranks' losses to DDP's, of their mean."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        with as_plain_tensors():
            return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale if torch.is_grad_enabled() else gradient.mul_(ctx.scale), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Group, shard: WeightShard) -> Tensor:
        ctx.group, ctx.split = group, shard.split
        return shard.gathered(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        group = ctx.group
        mean = (gradient / group.size).contiguous()
        dist.all_reduce(mean, group=group.form_group(range(group.size), "weights"))
        return slice_for(group.rank, mean, ctx.split).clone(), None, None
