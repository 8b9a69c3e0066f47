"""What a batch holds, and how `training_step` takes it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.trees import leaves_in
from perfkit.errors import PerfkitError

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_PLAIN = (str, bytes, int, float)


def takes_iterator(module: Any, stage: str = "training") -> bool:
    """Whether the stage's step takes `dataloader_iter`, and so fetches its batches itself."""
    return "dataloader_iter" in inspect.signature(getattr(module, f"{stage}_step")).parameters


def step_arguments(module: Any, batch_idx: int) -> tuple[int, ...]:
    """Returns what Lightning passes to `training_step` after the batch."""
    parameters = inspect.signature(module.training_step).parameters.values()
    takes_index = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return (batch_idx,) if takes_index else ()


def ends_optimizer_step(trainer: Trainer) -> bool:
    """Whether the optimizer steps after the current batch, or gradients only accumulate."""
    return not trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Trainer) -> bool:
    """True in the last epoch of `StochasticWeightAveraging`, which only renews batch norm's statistics."""
    return trainer.fit_loop._skip_backward


def is_column(item: Any) -> bool:
    """Whether it could have a row for each sample: a tensor, an array, or a list of numbers or texts."""
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], _PLAIN) and isinstance(item[-1], _PLAIN)
    return isinstance(item, torch.Tensor | np.ndarray)


def collated_shapes(batch: Any) -> list[tuple[int, ...]]:
    """Returns the shape of each column. A list or a nested tensor has only a length."""

    def shape(column: Any) -> tuple[int, ...]:
        if getattr(column, "is_nested", False):
            return (len(column.unbind()),)
        return (len(column),) if isinstance(column, list | tuple) else column.shape

    return [shape(column) for column in leaves_in(batch, is_column)]


def evident_batch_size(
    batch: Any, trainer: Trainer, shapes: list[tuple[int, ...]] | None = None
) -> int | None:
    """Returns the first dimension, if everything in the batch shares it and the loader agrees."""
    loader = trainer.train_dataloader
    if len(_loaders_in(loader)) > 1:
        return None
    return _first_dimension(
        collated_shapes(batch) if shapes is None else shapes, loader, trainer.is_last_batch
    )


def evaluation_batch_size(
    trainer: Trainer, shapes: list[tuple[int, ...]], index: int, loader: int
) -> int | None:
    """As `evident_batch_size`, for batch `index` of a `loader` of the running validation, test or predict."""
    loop: Any = trainer._active_loop
    loaders = loop._combined_loader.flattened
    if len(loaders) > 1 and loop._combined_loader._mode != "sequential":
        return None
    is_last = index + 1 >= loop.max_batches[loader] or loop.batch_progress.is_last_batch
    return _first_dimension(shapes, loaders[loader], is_last)


def _first_dimension(shapes: list[tuple[int, ...]], loader: Any, is_last: bool) -> int | None:
    sizes = {shape[0] for shape in shapes if shape}
    if len(sizes) != 1:
        return None
    (size,) = sizes
    # The loader's word catches batches that put time first, or that join their samples into one.
    stated = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if isinstance(stated, int) and size != stated and not (size < stated and is_last):
        return None
    return size


def _loaders_in(loader: Any) -> list[Any]:
    if isinstance(loader, Mapping):
        loader = list(loader.values())
    if isinstance(loader, list | tuple) and loader and isinstance(loader[0], torch.utils.data.DataLoader):
        return list(loader)
    return [loader]


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise PerfkitError(
            f"training_step returned a {type(output).__name__} that is or holds no loss. Return a tensor "
            'with one element, or a mapping with one under "loss".'
        )
    return loss
