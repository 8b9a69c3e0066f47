"""Draws a CPU dropout mask as torch does, but steps its Mersenne Twister many words at a time."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from perfkit._torch.dispatch import count_dispatch_modes
from perfkit.core.jit import compiled
from perfkit.recompute import raw_access

_WORTHWHILE = 2**16
_BLOCK, _LAG = 624, 397  # MT19937's sizes (Matsumoto and Nishimura, 1998), as are its other constants below
_CHUNK = 2 * _BLOCK  # draws, of two words each: few enough to stay in the cache
# How a generator's state begins. `left` is one more than the block's unread words.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("block", "u8", _BLOCK)])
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
        and (generator is None or generator.device.type == "cpu")
        and not count_dispatch_modes()  # Another mode must see the op that was called.
        and draws_as_torch_does()
    ):
        return _draw(mask, p, generator)
    return torch.ops.aten.bernoulli_.float(mask, p, generator=generator)


@functools.cache
def draws_as_torch_does() -> bool:
    """Some builds of torch leave the draw to MKL, which gives other bits."""
    ours, theirs = generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    masks = [torch.empty(3 * _CHUNK + 7, dtype=torch.bfloat16, device="cpu") for _ in generators]
    for generator in generators:
        torch.rand(1, generator=generator, dtype=torch.float32, device="cpu")  # to start within a block
    _draw(masks[0], 0.7, ours)
    masks[1].bernoulli_(0.7, generator=theirs)
    return torch.equal(*masks) and torch.equal(ours.get_state(), theirs.get_state())


def _draw(mask: Tensor, p: float, generator: torch.Generator | None) -> Tensor:
    generator = generator or torch.default_generator
    word = _WORDS[mask.dtype]
    # Through DLPack, since `numpy()` would forbid resizing the mask's own storage.
    with raw_access.unannounced():
        marks = torch.from_dlpack(mask.detach().view(-1).view(word)).numpy()
    one = torch.ones(1, dtype=mask.dtype, device="cpu").view(word).numpy()[0]
    raw_state = generator.get_state()
    state = np.frombuffer(raw_state.numpy(), _STATE, count=1)[0]
    stream = np.empty(_BLOCK + 2 * _CHUNK, dtype=np.uint32)
    stream[:_BLOCK] = state["block"]
    read = _mark_below(stream, _BLOCK + 1 - int(state["left"]), math.ceil(p * _FRACTIONS), one, marks)
    state["block"], state["next"], state["left"] = stream[:_BLOCK], read, _BLOCK + 1 - read
    generator.set_state(raw_state)
    return mask


@compiled
def _mark_below(stream: np.ndarray, read: int, threshold: int, one: np.integer, marks: np.ndarray) -> int:
    """`stream` starts with the generator's block, of which `read` words are used. It ends that way too."""
    for start in range(0, len(marks), _CHUNK):
        part = marks[start : start + _CHUNK]
        end = read + 2 * len(part)
        last_block = (end - 1) // _BLOCK * _BLOCK
        for at in range(last_block):
            joined = np.uint32(stream[at] & 0x80000000 | stream[at + 1] & 0x7FFFFFFF)
            stream[at + _BLOCK] = stream[at + _LAG] ^ joined >> 1 ^ (0x9908B0DF if joined & 1 else 0)
        words = stream[read:end]
        for at in range(len(part)):
            draw = np.int64(_tempered(words[2 * at])) << 32 | np.int64(_tempered(words[2 * at + 1]))
            part[at] = one * (draw & (_FRACTIONS - 1) < threshold)
        block = stream[last_block:]
        for at in range(_BLOCK):
            stream[at] = block[at]
        read = end - last_block
    return read


@compiled
def _tempered(word: np.uint32) -> np.uint32:
    word = np.uint32(word ^ word >> 11)
    word = np.uint32(word ^ word << 7 & 0x9D2C5680)
    word = np.uint32(word ^ word << 15 & 0xEFC60000)
    return np.uint32(word ^ word >> 18)
