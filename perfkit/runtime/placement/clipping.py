"""Clips gradients that lie on several devices to the bits that one device would give."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


def clip_by_norm(parameters: Iterable[Tensor], limit: float) -> None:
    """torch sums the norms device by device, so its total would round otherwise under each placement."""
    parameters = list(parameters)
    gradients = [each.grad for each in parameters if each.grad is not None]
    if len({gradient.device for gradient in gradients}) < 2:
        torch.nn.utils.clip_grad_norm_(parameters, limit)
        return
    norms = [torch.linalg.vector_norm(gradient).to(gradients[0].device) for gradient in gradients]
    torch.nn.utils.clip_grads_with_norm_(parameters, limit, torch.linalg.vector_norm(torch.stack(norms)))
