"""Gives a rank weights that no other rank writes to."""

from __future__ import annotations

import itertools

from torch import nn


def unshare_weights(module: nn.Module | None, start_method: str) -> None:
    """Tensors reach a new process through shared memory, and Lightning copies them only for "spawn".

    Call it before the ranks first meet, so that all have copied before one writes.
    """
    if module is not None and start_method == "forkserver":
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if tensor.is_cpu and not nn.parameter.is_lazy(tensor):
                tensor.data = tensor.data.clone()
