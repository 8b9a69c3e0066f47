"""What perfkit assumes of copy-on-write storages."""

from __future__ import annotations

import torch

from perfkit._torch import copy_on_write, tensors


def check_only_a_write_ends_copy_on_write_and_the_last_holder_stays_in_place() -> None:
    for write in (lambda t: t.data[1:].add_(1), torch.Tensor.data_ptr, torch.Tensor.numpy):
        tensor = torch.zeros(4)
        address = tensor.data_ptr()
        assert not copy_on_write.is_copy_on_write(tensor)
        tensors.lazy_clone(tensor)
        assert tensor.sum() == 0 and copy_on_write.is_copy_on_write(tensor)
        write(tensor)
        assert not copy_on_write.is_copy_on_write(tensor) and tensor.data_ptr() == address
