"""Builds a model that is never whole on any rank, with the values that one process would give it.

Every rank runs the same code with the same random state, but keeps only its share of the parameters.
Any other parameter is lent to it for the length of one op.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from perfkit._torch.modules import buffers_of, initialiser_of, parameters_of
from perfkit._torch.tensors import swap_content
from perfkit.distributed.skeleton import CPU, is_dense
from perfkit.pipeline.runtime.weights import StageWeights


@contextmanager
def shared_out(weights: StageWeights) -> Iterator[None]:
    """Parameters that modules register meanwhile are divided among the ranks."""

    def adopt(module: nn.Module, name: str, parameter: Any) -> None:
        if is_dense(parameter) and not parameter.is_meta:
            weights.may_not_be_whole = True
            weights.adopt(parameter, f"{type(module).__name__}.{name}")

    hook = register_module_parameter_registration_hook(adopt)
    try:
        with weights.lending():
            yield
    finally:
        hook.remove()


def _on_meta(module: nn.Module) -> list[tuple[str, Tensor]]:
    tensors = *parameters_of(module).items(), *buffers_of(module).items()
    return [(name, tensor) for name, tensor in tensors if tensor is not None and tensor.is_meta]


def has_meta_tensors(model: nn.Module) -> bool:
    return any(_on_meta(module) for module in model.modules())


def leave_meta_device(model: nn.Module, weights: StageWeights) -> list[str]:
    """Initialises meta tensors as their modules would. Returns the names of those that nothing wrote."""
    weights.may_not_be_whole = True
    fresh: list[tuple[nn.Module, str, str]] = []
    needy = {id(module) for module in model.modules() if _on_meta(module)}
    seen: set[int] = set()

    def visit(module: nn.Module, path: str, initialiser: Any) -> None:
        seen.add(id(module))
        initialiser = (
            getattr(module, "_init_weights", initialiser) if hasattr(module, "config") else initialiser
        )
        for name, tensor in _on_meta(module):
            unset = math.nan if tensor.is_floating_point() else 0
            content = torch.full_like(tensor.detach(), unset, device=CPU)
            if isinstance(tensor, nn.Parameter):
                swap_content(tensor, content)
                weights.adopt(tensor, f"{path}{name}")
            else:
                buffers_of(module)[name] = content
            fresh.append((module, name, f"{path}{name}"))
        for name, child in module.named_children():
            if id(child) not in seen:
                visit(child, f"{path}{name}.", initialiser)
        if id(module) not in needy:
            return
        if reset := initialiser_of(module):
            reset()
            written.add(id(module))
        if initialiser is not None:  # A Hugging Face model initialises its modules itself.
            initialiser(module)
            written.add(id(module))

    written: set[int] = set()
    with weights.lending(), torch.no_grad():
        visit(model, "", None)
        return [
            path
            for module, name, path in fresh
            if id(module) not in written or bool(getattr(module, name).isnan().any())
        ]
