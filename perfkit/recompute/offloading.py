"""Keeps an op's output in host memory until backward needs it. To a tape, that is one more shortcut.

The copies run on the computing stream, so they are in order with every kernel that uses the value.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perfkit.core.storages import dense
from perfkit.recompute.shortcuts import Call, Shortcut


@functools.cache
def through_the_host(output: int) -> Shortcut:
    return Shortcut("a copy in host memory", functools.partial(_send, output))


def _send(output: int, args: Sequence[Any], outputs: Sequence[Any]) -> Call | None:
    """Copies the whole storage, since most saved tensors are views."""
    tensor = outputs[output]
    if (inner := dense(tensor)) is None:
        return None
    nbytes = inner.untyped_storage().nbytes()
    count, rest = divmod(nbytes, inner.element_size())
    if rest or not count:
        return None
    whole = (inner if inner.device == tensor.device else tensor).as_strided((count,), (1,), 0)
    on_host = _host_memory(nbytes, pinned=whole.is_cuda).view(whole.dtype)
    return _fetch, (on_host.copy_(whole, non_blocking=whole.is_cuda), whole.device)


def _host_memory(nbytes: int, pinned: bool) -> Tensor:
    """Neither kind reports to the memory meter, so neither counts against `max_memory`."""
    if pinned:  # torch pools these, and reuses one only after the copies that it was given have ended.
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(np.empty(nbytes, np.uint8))


def _fetch(on_host: Tensor, device: torch.device) -> Tensor:
    return on_host.to(device, non_blocking=device.type == "cuda", copy=True)
