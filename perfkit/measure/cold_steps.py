"""Which steps do work that later ones will not, so that nothing may be planned from them."""

from __future__ import annotations

import torch
from torch import nn


def starts_cold(model: nn.Module) -> bool:
    """Whether the first step's times include loading each kernel, as they do on an accelerator."""
    return any(not parameter.is_cpu and not parameter.is_meta for parameter in model.parameters())


def cudnn_searches(model: nn.Module) -> bool:
    """Whether a step with new shapes tries out kernels, whose workspaces would pass for the step's own."""
    return torch.backends.cudnn.benchmark and any(parameter.is_cuda for parameter in model.parameters())
