"""Recognises steps that do one-off work, such as loading kernels, so that no plan is based on them."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import nn


def starts_cold(model: nn.Module) -> bool:
    """Whether the first step's times include loading each kernel, as they do on an accelerator."""
    return any(not parameter.is_cpu and not parameter.is_meta for parameter in model.parameters())


def cudnn_searches(model: nn.Module) -> bool:
    """Whether cuDNN tries out kernels for new shapes. Their workspaces would inflate the step's memory."""
    return torch.backends.cudnn.benchmark and any(parameter.is_cuda for parameter in model.parameters())


class CudnnSearches:
    """Detects the steps in which cuDNN tried out kernels, as it does for new shapes or unfrozen layers."""

    _MOST_IN_A_ROW = 3  # After that, searching is part of every step.

    def __init__(self, model: nn.Module) -> None:
        self._model, self._in_a_row = model, 0
        self._seen: set[int] = set()

    def count_step(self, shapes: Hashable) -> bool:
        """Records one measured step, and returns whether cuDNN searched in it."""
        if not cudnn_searches(self._model):
            return False
        self._in_a_row = 0 if hash(shapes) in self._seen else self._in_a_row + 1
        self._seen.add(hash(shapes))
        return 0 < self._in_a_row <= self._MOST_IN_A_ROW
