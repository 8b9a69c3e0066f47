"""Hands the stages' gradients to Lightning when it expects them, and clips them by their global norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from perfkit.core.source_lines import refuse_call
from perfkit.pipeline.runtime.weights import StageWeights
from perfkit.trainer.clipping import LocalNorm


class Gradients:
    """One batch's. Lightning zeroes gradients after `training_step`, by when the schedule has made them."""

    def __init__(
        self, weights: StageWeights, zeroed: Collection[int], keeps_old: bool, may_discard: bool
    ) -> None:
        """`zeroed` has the ids of the parameters whose gradients Lightning is about to zero."""
        self._weights = weights
        # The others accumulate in place. A tied weight's earlier gradient must not be added up again.
        own = (weight for weight in weights if weights.group.rank in weight.holders)
        self._apart = [w for w in own if may_discard or id(w.parameter) in zeroed or len(w.holders) > 1]
        self._aside = [
            w.parameter.grad if keeps_old or id(w.parameter) not in zeroed else None for w in self._apart
        ]
        self.discard()

    def discard(self) -> None:
        """Drops what this batch has added, so that it can run again."""
        for weight in self._apart:
            weight.parameter.grad = None

    def tied_with_gradient(self) -> list[str]:
        return [w.name for w in self._apart if len(w.holders) > 1 and w.parameter.grad is not None]

    def set_aside(self, tied_with_gradient: Collection[str]) -> None:
        for at, weight in enumerate(self._apart):
            fresh = weight.parameter.grad
            if weight.name in tied_with_gradient:
                fresh = torch.zeros_like(weight.parameter) if fresh is None else fresh.to_dense()
                self._weights.group.add_up(fresh, sorted(weight.holders))
            weight.parameter.grad, self._aside[at] = self._aside[at], fresh

    def stand_in_for(self, loss: Tensor, expected: float | None) -> Tensor:
        """A loss whose backward pass delivers them. `expected` is the factor that they already have."""

        def deliver(factor: Tensor) -> None:
            if expected is not None and not math.isclose(float(factor), expected, rel_tol=1e-2):
                raise refuse_call(
                    "The model's own `backward` scales the loss, but under PipelineStrategy the gradients "
                    "are made before it is called. Scale the loss in training_step."
                )
            while self._apart:
                parameter, fresh = self._apart.pop().parameter, self._aside.pop()
                if fresh is not None:
                    parameter.grad = fresh if parameter.grad is None else fresh.add_(parameter.grad)

        stand_in = loss.detach().requires_grad_()
        stand_in.register_hook(deliver)
        return stand_in


def clip_values(clip: Callable[..., None], parameters: Any, *args: Any, **kwargs: Any) -> None:
    """In the place of `clip_grad_value_`, which fails without gradients, as on a frozen stage."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if any(parameter.grad is not None for parameter in parameters):
        clip(parameters, *args, **kwargs)


def norm_over_ranks(
    weights: StageWeights, gradients: list[Tensor], order: float, local_norm: LocalNorm
) -> Tensor:
    """Collective. Returns the norm of all stages' gradients, in which a tied weight counts once."""
    group = weights.group
    copies = {id(w.parameter.grad) for w in weights if group.rank in w.holders[1:]}
    own = local_norm([g for g in gradients if id(g) not in copies])
    norms = torch.zeros(group.size, dtype=torch.float64, device=group.medium)
    norms[group.rank] = own
    group.add_up(norms)
    total = torch.linalg.vector_norm(norms, order).to(group.device)
    return total.to(gradients[0].dtype) if gradients else total
