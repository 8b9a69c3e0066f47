"""Makes `ModelPruning` rewind weights as in plain training, although perfkit moves or shards them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from perfkit.patches import Patches
from perfkit.trainer.packages import lightning_classes


def keep_rewinds_plain(trainer: Any, trainers_device: torch.device, patches: Patches) -> None:
    """Patches each `ModelPruning` callback, so that a rewind does not depend on where a layer lies.

    Lightning assigns the lottery ticket's data to the weight, which copies it only to another device. On
    the CPU the two share memory from then on, so later rewinds change nothing.
    """
    for callback in trainer.callbacks:
        if "ModelPruning" in lightning_classes(callback):
            patches.wrap(callback, "_copy_param", functools.partial(_rewind, trainers_device.type == "cpu"))


def _rewind(
    shares: bool, rewind: Callable[..., None], layer: nn.Module, ticket: nn.Module, name: str
) -> None:
    weight = getattr(layer, f"{name}_orig", None)
    if getattr(ticket, name) is not weight:
        rewind(layer, copy.deepcopy(ticket), name)
        # Older releases of Lightning rewind only the masked copy of the weight.
        if shares and weight is not None and torch.equal(weight.cpu(), getattr(ticket, name)):
            setattr(ticket, name, weight)
