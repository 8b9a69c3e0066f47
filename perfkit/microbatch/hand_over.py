"""Gathers the micro-batches' gradients unseen, and hands them over in Lightning's own backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.tensors import HOOK_TABLES
from perfkit.errors import PerfkitError
from perfkit.microbatch.rules import NotExact, is_close


def loss_scale(trainer: Any) -> float | Tensor:
    """Returns what Lightning will multiply this batch's loss by."""
    scale, scaler = 1 / trainer.accumulate_grad_batches, getattr(trainer.precision_plugin, "scaler", None)
    return (
        scale if scaler is None else scaler.scale(torch.ones((), device=trainer.strategy.root_device)) * scale
    )


class BatchGradients:
    """One batch's gradients. They gather in `.grad`, while the earlier ones wait aside.

    They are never added to the earlier ones in place, because a batch that fails could not be undone then.
    DDP's reducer ignores them, since it is armed only once its forward has returned.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._earlier = weights, [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None

    def take(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each weight that got a gradient, with it, and puts the earlier gradients back."""
        found = [(weight, gradient) for weight in self._weights if (gradient := weight.grad) is not None]
        for weight, gradient in zip(self._weights, self._earlier, strict=True):
            weight.grad = gradient
        self._weights, self._earlier = [], []
        return found

    def _hooks(self) -> list[tuple[dict[int, Any], dict[int, Any]]]:
        tables = (getattr(weight, name) for name in HOOK_TABLES for weight in self._weights)
        return [(table, dict(table)) for table in tables if table]

    @contextmanager
    def refusing_new_hooks(self) -> Iterator[None]:
        """Surrounds a forward pass, which would register its hook once for each micro-batch."""
        before = {key for _, hooks in self._hooks() for key in hooks}
        try:
            yield
        finally:
            new = [table.pop(key) for table, hooks in self._hooks() for key in hooks.keys() - before]
        if new:
            raise NotExact("the step registers a hook on a weight")

    def backward(self, roots: list[Tensor], gradients: list[Tensor]) -> None:
        """Adds a micro-batch's gradients, while the weights' hooks are off."""
        tables = self._hooks()
        try:
            for table, _ in tables:
                table.clear()
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, gradients)
        finally:
            for table, hooks in tables:
                table.update(hooks)


def stand_in(loss: Tensor, scale: float | Tensor, gradients: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Returns a loss whose backward gives each weight its gradient, which is that of `loss * scale`."""
    weights, own = [weight for weight, _ in gradients], [gradient for _, gradient in gradients]
    return _HandOver.apply(loss.detach().requires_grad_(loss.requires_grad), scale, own, *weights)


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: float | Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.expected, ctx.gradients = torch.ones_like(loss) * scale, gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd takes a gradient without a copy only if nothing else holds it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None or torch.is_grad_enabled():
            raise PerfkitError(
                "The loss is differentiated twice, or with create_graph=True, but micro-batches have made "
                "its gradients already. Give MemoryBudget exact=True, which uses no micro-batches."
            )
        if not is_close(factor, ctx.expected):  # A hook or a plugin has scaled the loss.
            ratio = (factor / ctx.expected).item()
            for gradient in gradients:
                gradient.mul_(ratio)
        return None, None, None, *gradients
