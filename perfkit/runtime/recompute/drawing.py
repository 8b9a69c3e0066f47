"""Draws a CPU dropout mask as torch does, from the same generator, without its branch on each element."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from perfkit.planning.compiling import compiled

_CHUNK = 2**14  # draws, few enough to stay in the cache
_WORTHWHILE = 4 * _CHUNK
_FRACTIONS = 2**53  # torch makes a double in [0, 1) from a draw's low bits, and compares that with p.
_WORDS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def bernoulli_(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    """In place of `aten.bernoulli_.float`."""
    is_usual = type(mask) is Tensor and mask.is_cpu and mask.dtype in _WORDS and not mask.is_nested
    if (
        is_usual
        and mask.layout is torch.strided
        and mask.is_contiguous()
        and mask.numel() >= _WORTHWHILE
        and 0 < p < 1
        and not torch._C._len_torch_dispatch_stack()  # Another mode must see the op that was called.
        and draws_as_torch_does()
    ):
        return _draw(mask, p, generator)
    return torch.ops.aten.bernoulli_.float(mask, p, generator=generator)


@functools.cache
def draws_as_torch_does() -> bool:
    """Some builds of torch leave the draw to MKL, which gives other bits."""
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    masks = [torch.empty(_WORTHWHILE + 7, dtype=torch.bfloat16, device="cpu") for _ in generators]
    _draw(masks[0], 0.7, generators[0])
    masks[1].bernoulli_(0.7, generator=generators[1])
    return torch.equal(*masks) and torch.equal(*(generator.get_state() for generator in generators))


def _draw(mask: Tensor, p: float, generator: torch.Generator | None) -> Tensor:
    word = _WORDS[mask.dtype]
    words = np.from_dlpack(mask.detach().view(-1).view(word))
    one = int(torch.ones((), dtype=mask.dtype, device="cpu").view(word))
    draws = np.empty(_CHUNK, dtype=np.int64)
    for start in range(0, len(words), _CHUNK):
        part = words[start : start + _CHUNK]
        torch.from_numpy(draws[: len(part)]).random_(generator=generator)
        _mark_below(draws, math.ceil(p * _FRACTIONS), one, part)
    return mask


@compiled
def _mark_below(draws: np.ndarray, threshold: int, one: int, words: np.ndarray) -> None:
    for at in range(len(words)):
        words[at] = one * ((draws[at] & (_FRACTIONS - 1)) < threshold)
