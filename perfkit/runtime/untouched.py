"""Lets a step run for measurement's sake, and puts back everything that it changed."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from perfkit.runtime.recompute.values import RandomState
from perfkit.runtime.tensors import distinct_storages, flat_view, tensors_in


@contextmanager
def untouched(model: nn.Module, batch: object = None) -> Iterator[None]:
    """Restores weights, buffers, gradients, modules' attributes, the batch and every random state.

    Inside, gradients start as None. The copies wait in host memory.
    """
    modules = list(model.modules())
    attributes = [dict(vars(module)) for module in modules]
    held = [item for fields in attributes for name, item in fields.items() if name != "_trainer"]
    containers = [
        (item, copy.copy(item)) for item in (*held, batch) if isinstance(item, list | dict | set | deque)
    ]
    tensors = tensors_in([[item for item in held if isinstance(item, Tensor | list | tuple | dict)], batch])
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    contents = [(s, flat_view(s).to("cpu", copy=True)) for s in distinct_storages(tensors)]
    aliases = [(t, t.data) for t in tensors if type(t) in (Tensor, nn.Parameter) and t.is_leaf]
    gradients = [(p, p.grad, p.requires_grad) for p in model.parameters()]
    generators = [item for item in held if isinstance(item, torch.Generator)]
    with same_random_state({tensor.device for tensor in tensors}, generators):
        for parameter, _, _ in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            for module, fields in zip(modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(fields)
            for container, before in containers:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
            for tensor, data in aliases:
                tensor.data = data
            for storage, before_bytes in contents:
                flat_view(storage).copy_(before_bytes)
            for parameter, gradient, trainable in gradients:
                parameter.grad, parameter.requires_grad = gradient, trainable


@contextmanager
def same_random_state(devices: set[torch.device], generators: list[torch.Generator]) -> Iterator[None]:
    states = [RandomState(None, device) for device in {torch.device("cpu"), *devices}]
    states += [RandomState(generator, generator.device) for generator in generators]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for state in states:
            stack.callback(state.set, state.state)
        yield
