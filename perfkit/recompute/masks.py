"""Holds a tensor of two values, such as a dropout mask, in one bit an element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.jit import compiled
from perfkit.core.storages import flat_view
from perfkit.recompute.checksums import host_bytes

Packed = tuple[Callable[..., Tensor], tuple[Any, ...]]  # Calling it gives the storage's bytes back.
_WORDS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}
_LANES = 256  # Each word of bits takes one element from each of 32 runs this long, which vectorises.
_GATHER_BITS, _SPREAD_BITS = 0x0102040810204080, 0x0101010101010101
_SELECT_BITS = 0x8040201008040201 - 2**64


def pack_on_host(mask: Tensor) -> Packed | None:
    """Packs in one pass, which also checks that the storage holds only zero and one other value."""
    words = host_bytes(mask, 0, mask.untyped_storage().nbytes()).view(_WORDS[mask.element_size()])
    count = len(words)
    lanes = min(_LANES, -(-count // 32))
    bits = torch.empty(-(-count // (32 * lanes)), lanes, dtype=torch.int32, device="cpu")
    other, is_two_valued = _pack(words, _rows_of(bits))
    return (_unpack_on_host, (bits, count, other, mask.dtype)) if is_two_valued else None


def _unpack_on_host(bits: Tensor, count: int, other: int, dtype: torch.dtype) -> Tensor:
    mask = torch.empty(count, dtype=dtype, device="cpu")
    _unpack(_rows_of(bits), other, host_bytes(mask, 0, mask.nbytes).view(_WORDS[dtype.itemsize]))
    return mask


def _rows_of(bits: Tensor) -> np.ndarray:
    return host_bytes(bits, 0, bits.nbytes).view(np.int32).reshape(bits.shape)


@compiled
def _pack(words: np.ndarray, bits: np.ndarray) -> tuple[int, bool]:
    other = words[0]
    for word in words:
        if word:
            other = word
            break
    lanes, is_mixed = bits.shape[1], False
    for block in range(len(bits)):
        row = bits[block]
        for lane in range(lanes):
            row[lane] = 0
        for bit in range(32):
            start = (32 * block + bit) * lanes
            run, flag = words[start : start + lanes], np.int32(1 << bit)
            for lane in range(len(run)):
                row[lane] |= flag if run[lane] else np.int32(0)
                is_mixed |= (run[lane] != 0) & (run[lane] != other)
    return other, not is_mixed


@compiled
def _unpack(bits: np.ndarray, other: int, words: np.ndarray) -> None:
    lanes = bits.shape[1]
    words[0] = 0
    zero = words[0]
    words[0] = other
    value = words[0]  # In the words' own width, the loop vectorises.
    for block in range(len(bits)):
        row = bits[block]
        for bit in range(32):
            start = (32 * block + bit) * lanes
            run, flag = words[start : start + lanes], np.int32(1 << bit)
            for lane in range(len(run)):
                run[lane] = value if np.int32(row[lane] & flag) else zero


def pack_with_ops(mask: Tensor) -> Packed:
    """Packs a storage of zeros and ones on any device, without waiting for that device."""
    values = flat_view(mask.untyped_storage(), mask.dtype)
    count = len(values)
    flags = torch.empty(-(-count // 8) * 8, dtype=torch.bool, device=mask.device)
    flags[:count] = values
    if count % 8:
        flags[count:] = False
    # One multiplication moves the lowest bit of each of eight bytes into the top byte.
    bits = flags.view(torch.int64).mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
    return _unpack_with_ops, (bits, count, mask.dtype)


def _unpack_with_ops(bits: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    spread = bits.long().mul_(_SPREAD_BITS).bitwise_and_(_SELECT_BITS).view(torch.uint8)
    flags = spread[:count].clamp(max=1)
    return flags.view(dtype) if dtype is torch.bool else flags.to(dtype)
