"""What can be told about a batch by looking at it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_PLAIN = (str, bytes, int, float)


def collated_shapes(batch: Any) -> list[tuple[int, ...]]:
    """The shape of each tensor and array. A list of numbers or texts counts as one of its length."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return [(len(batch.unbind()),) if getattr(batch, "is_nested", False) else batch.shape]  # type: ignore[union-attr]
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], _PLAIN) and isinstance(batch[-1], _PLAIN):
            return [(len(batch),)]
        parts: Any = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    else:
        return []
    return [shape for part in parts for shape in collated_shapes(part)]


def evident_batch_size(
    batch: Any, trainer: Trainer, shapes: list[tuple[int, ...]] | None = None
) -> int | None:
    """The first dimension, if everything in the batch shares it and the loader agrees."""
    sizes = {shape[0] for shape in (collated_shapes(batch) if shapes is None else shapes) if shape}
    loader = trainer.train_dataloader
    if len(sizes) != 1 or len(_loaders_in(loader)) > 1:
        return None
    (size,) = sizes
    # The loader's word catches batches that put time first, or that join their samples into one.
    stated = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if isinstance(stated, int) and size != stated and not (size < stated and trainer.is_last_batch):
        return None
    return size


def _loaders_in(loader: Any) -> list[Any]:
    if isinstance(loader, Mapping):
        loader = list(loader.values())
    if isinstance(loader, list | tuple) and loader and isinstance(loader[0], torch.utils.data.DataLoader):
        return list(loader)
    return [loader]
