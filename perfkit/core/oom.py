"""Tells an out-of-memory (OOM) error from any other."""

from __future__ import annotations

import torch

# On a CPU, and in libraries such as cuDNN and cuBLAS, torch raises a plain RuntimeError.
_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc", "_ALLOC_FAILED")
OOM_TYPES = (RuntimeError, MemoryError)  # to catch, before asking `is_out_of_memory`


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)
