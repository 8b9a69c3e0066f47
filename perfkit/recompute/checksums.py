"""Checksums of storages, to notice a write that nothing reported."""

from __future__ import annotations

import ctypes
import operator
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from perfkit._torch.tensors import const_address_of, no_dispatch, no_torch_function
from perfkit.core.storages import flat_view

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MEMORY = ctypes.c_char * 2**46  # One type serves every size, since making a type is slow.
_SMALL_BYTES = 64 * 2**10  # Up to here, one pass on the host is quicker than calling torch.


def words_of(storage: UntypedStorage) -> Tensor:
    """Returns the storage as the widest integers that fill it."""
    kinds = (torch.int64, torch.int32, torch.int16, torch.uint8)
    return flat_view(storage, next(kind for kind in kinds if storage.nbytes() % kind.itemsize == 0))


def host_bytes(tensor: Tensor, first: int, count: int) -> np.ndarray:
    """Returns bytes of a CPU tensor's storage, for as long as the caller holds the tensor.

    `numpy()` would count as a write, fix the storage's size, and take much longer.
    """
    memory: Any = _MEMORY.from_address(const_address_of(tensor) + first)
    return np.frombuffer(memory, np.uint8, count)


def checksum(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Returns two sums that copy nothing. The words' can miss flipped signs, and the numbers' low bits."""
    words = words_of(storage)
    sums = [words.sum(dtype=words.dtype)]
    if dtype in (torch.float32, torch.float64):
        sums.append(flat_view(storage, dtype).sum())
    return torch.cat([total.reshape(1).view(torch.uint8) for total in sums])


def fingerprint(tensor: Tensor) -> object:
    """Returns a checksum of the memory that a plain tensor spans, as a value that compares with `==`."""
    size, first = tensor.element_size(), int(tensor.storage_offset())
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        strides = tensor.stride()
        count = 1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    if count * size <= _SMALL_BYTES and tensor.is_cpu:
        return zlib.crc32(host_bytes(tensor, first * size, count * size).data)
    with no_torch_function(), no_dispatch():
        span = tensor.detach().as_strided((count,), (1,), first)
        words = span.view(_WORDS[size])
        sums = words.sum(dtype=words.dtype), span.sum() if span.dtype in _SUMMED else None
        return [total is None or total.reshape(1).view(torch.uint8).tolist() for total in sums]
