"""A module with its inputs, and each rank's share of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from perfkit.core.devices import CPU
from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError


def sum_of_outputs(output: Any) -> Tensor:
    """Returns the default loss: the model's own `"loss"` if it has one, or else the sum of its outputs."""
    if isinstance(output, Tensor) and output.requires_grad and not output.is_complex():
        return output.sum()
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    sums = [tensor.sum().real for tensor in tensors_in(output) if tensor.requires_grad]
    if not sums:
        raise PerfkitError("no output needs a gradient, so it can be measured only with forward_only")
    return sum((other.to(sums[0].device) for other in sums[1:]), sums[0])


def rank_shares(batch_size: int, ranks: int) -> list[int]:
    each, remainder = divmod(batch_size, ranks)
    return [each + remainder] + [each] * (ranks - 1)


@dataclass(frozen=True)
class Workload:
    """A module with the inputs and the loss function that it is measured with."""

    module: nn.Module
    inputs: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss_fn: Callable[[Any], Tensor] = sum_of_outputs
    batch_dim: int = 0

    def input_tensors(self) -> list[Tensor]:
        return tensors_in((self.inputs, self.kwargs))

    def tensors(self) -> list[Tensor]:
        return [*self.module.parameters(), *self.module.buffers(), *self.input_tensors()]

    def devices(self) -> list[torch.device]:
        """Returns the devices that hold its tensors. The CPU is listed only if there is no other."""
        return sorted({tensor.device for tensor in self.tensors()} - {CPU}, key=str) or [CPU]

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Workload:
        """Returns a copy with `change` applied to each input tensor.

        A tensor that is passed twice stays one tensor, because self-attention has a faster path for that.
        """
        changed: dict[int, Tensor] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in changed:
                changed[id(tensor)] = change(tensor.detach()).requires_grad_(tensor.requires_grad)
            return changed[id(tensor)]

        inputs, kwargs = apply_to_collection((self.inputs, self.kwargs), Tensor, once, allow_frozen=True)
        return replace(self, inputs=inputs, kwargs=kwargs)

    def to(self, device: torch.device | None) -> Workload:
        if device is None:
            return self
        self.module.to(device)
        return self.with_inputs(lambda tensor: tensor.to(device))

    def batch_size(self, ranks: int) -> int:
        batched = [tensor for tensor in self.input_tensors() if self._has_batch_dim(tensor)]
        size = batched[0].shape[self.batch_dim] if batched else 0
        if size < ranks:
            raise PerfkitError(
                f"The inputs have {size} samples along dimension {self.batch_dim}, too few for {ranks} "
                "ranks. Give a larger batch, fewer ranks, or the right batch_dim."
            )
        return size

    def share_of(self, rank: int, ranks: int) -> Workload:
        """Returns one rank's part of the batch, copied, since a view would count its whole base's memory."""
        if ranks == 1:
            return self.with_inputs(Tensor.clone)
        size = self.batch_size(ranks)
        shares = rank_shares(size, ranks)

        def cut(tensor: Tensor) -> Tensor:
            if self._has_batch_dim(tensor) and tensor.shape[self.batch_dim] == size:
                tensor = tensor.split(shares, self.batch_dim)[rank]
            return tensor.clone()

        return self.with_inputs(cut)

    def _has_batch_dim(self, tensor: Tensor) -> bool:
        return -tensor.dim() <= self.batch_dim < tensor.dim()
