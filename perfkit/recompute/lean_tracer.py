"""Traces a dry run in less memory than any plan needs, by keeping nothing that a plan could drop.

Backward reads ones in place of the dropped tensors. Its gradients are worthless, but its kernels, their
memory and their order are the real step's.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit.core.storages import dense
from perfkit.measure.memory import MemoryMeter
from perfkit.recompute.checked import CheckedTape, ReplayChecks
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.tracer import TracingTape
from perfkit.recompute.values import LiveValue, Recipe, ValueView

_SMALL_BYTES = 64 * 2**10


def filler(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns values that any backward formula accepts: ones as numbers, and zeros as indices."""
    return torch.full((count,), int(dtype.is_floating_point), dtype=dtype, device=device)


class _NeverCuts(FirstStepPolicy):
    def cuts_here(self, live_bytes: int) -> bool:
        return False


class _FillingTape(CheckedTape):
    _devices: dict[Any, torch.device]

    def _drop(self, output: Tensor, recipe: Recipe, name: Any, cached: bool) -> LiveValue | None:
        if not output.is_floating_point() and output.numel() * output.element_size() <= _SMALL_BYTES:
            return None  # It may hold lengths or offsets, which zeros cannot stand for.
        self._devices[name] = (output if (inner := dense(output)) is None else inner).device
        # With no operands, the recipe holds nothing in memory.
        return super()._drop(output, Recipe(recipe.func, [], {}, []), name, cached)

    def _before_storage_write(self, storage: UntypedStorage) -> None:
        value = self._pinned_value(storage)
        super()._before_storage_write(storage)
        if value is not None and value.latest is not None:  # No recipe will read the copy.
            value.storage = value.latest

    def unpack(self, packed: Any) -> Tensor:
        source = getattr(packed, "source", None)
        if type(source) is not ValueView:
            return super().unpack(packed)
        value = source.value
        if value.latest is not None or value.storage is not None or value.alive() is not None:
            return super().unpack(source)
        with self._overhead():
            count = value.nbytes // source.dtype.itemsize
            ones = filler(count, source.dtype, self._devices[value.name])
            if source.wrapper is not None:
                return source.view(ones.untyped_storage())
            return ones.as_strided(source.shape, source.stride, source.offset)


class LeanTracingTape(TracingTape, _FillingTape):
    """A tracing tape for dry runs, which replays nothing in backward."""

    def __init__(self, model: nn.Module, batch: Any, meter: MemoryMeter, checks: ReplayChecks) -> None:
        self._devices = {}
        super().__init__(model, batch, meter, checks, _NeverCuts(math.inf))
