"""An optimizer's weights, and keeping some of them out of its step."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    """Returns the weights in the order by which `state_dict` numbers them."""
    return [weight for each in optimizers for group in each.param_groups for weight in group["params"]]


class HiddenGradients:
    """Takes gradients away for a while, since an optimizer passes over a weight that has none."""

    def __init__(self) -> None:
        self._hidden: list[tuple[Tensor, Tensor | None]] = []

    def hide(self, weights: Iterable[Tensor]) -> None:
        self._hidden = [(weight, weight.grad) for weight in weights]
        for weight, _ in self._hidden:
            weight.grad = None

    def restore(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient
