"""What counts as running out of memory. Every feature asks `core.oom`."""

import pytest
import torch

from perfkit.core.oom import OOM_TYPES, is_out_of_memory

OUT_OF_MEMORY = [
    MemoryError(),
    torch.OutOfMemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    RuntimeError("std::bad_alloc"),
    RuntimeError("MPS backend out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]
OTHER_ERRORS = [RuntimeError("shapes cannot be multiplied"), ValueError("the cache ran out of memory")]


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=repr)
def test_each_allocators_failure_counts_and_can_be_caught(error):
    assert is_out_of_memory(error) and isinstance(error, OOM_TYPES)


@pytest.mark.parametrize("error", [*OTHER_ERRORS, KeyboardInterrupt()], ids=repr)
def test_no_other_error_counts(error):
    assert not is_out_of_memory(error)


@pytest.mark.parametrize("allocate", [lambda size: torch.empty(size, dtype=torch.uint8), bytearray])
def test_a_real_failure_on_the_cpu_counts(allocate):
    with pytest.raises(OOM_TYPES) as raised:
        allocate(2**60)
    assert is_out_of_memory(raised.value)
