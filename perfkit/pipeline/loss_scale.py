"""Keeps one loss scale for all stages, under `precision="16-mixed"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.modules import wrap_overflow_check
from perfkit.patches import Patches
from perfkit.pipeline.shared_model import SharedModel


class LossScale:
    """Makes every rank's scaler see every rank's overflows, so that all skip a step and rescale alike."""

    def __init__(self, model: SharedModel, patches: Patches) -> None:
        self._model, self._scaler = model, getattr(model.trainer.precision_plugin, "scaler", None)
        self.has_loss = True  # whether the last `training_step` returned one
        if self._scaler is not None:
            wrap_overflow_check(patches, self._scaler, self._on_any_rank)
            for method in ("unscale_", "step", "update"):
                patches.wrap(self._scaler, method, self._unless_skipped)

    def factor(self) -> float:
        """Returns what Lightning will multiply this batch's loss by."""
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def _on_any_rank(self, check: Callable[..., dict[Any, Tensor]], *args: Any, **kwargs: Any) -> Any:
        group = self._model.group
        found = torch.zeros((), dtype=torch.float32, device=group.medium)  # A frozen stage has none.
        for flag in check(*args, **kwargs).values():
            found += flag.to(group.medium)
        group.add_up(found)
        return {group.device: found.clamp(max=1).to(group.device)}  # Fused optimizers test for exactly 1.

    def _unless_skipped(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lightning leaves the scaler alone after a step that returns None, but a pipeline returns a zero."""
        return method(*args, **kwargs) if self.has_loss else None
