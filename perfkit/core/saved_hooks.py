"""Lets `torch.func` run where perfkit has saved-tensor hooks, under which it refuses to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from perfkit._torch.autograd import top_saved_tensor_hooks
from perfkit.patches import Patches


def lift_for_transforms(hooks: torch.autograd.graph.saved_tensors_hooks, patches: Patches) -> None:
    """Lifts the hooks while a transform runs, so they do not see what it saves."""

    @contextmanager
    def without_hooks(disable: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        top = top_saved_tensor_hooks()
        with ExitStack() as stack:
            if top is not None and top[0] is hooks.pack_hook:
                hooks.__exit__()
                stack.callback(hooks.__enter__)
            stack.enter_context(disable(*args, **kwargs))
            yield

    patches.wrap(torch.autograd.graph, "disable_saved_tensors_hooks", without_hooks)
