"""Lets a step run for measurement's sake, and puts back everything that it changed."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.data import DataLoader, Dataset

from perfkit._torch.compiler import is_compilers_own
from perfkit.runtime.random_state import RandomState, rnns_with_cudnn_dropout
from perfkit.runtime.tensors import PLAIN_TYPES, distinct_storages, flat_view

_MAX_DEPTH = 5
_NOT_STATE = (type, ModuleType, DataLoader, Dataset, str, bytes, int, float)
_MACHINERY = ("logging", "threading", "queue", "torch.distributed", "perfkit", "mlflow")
_LIGHTNING = ("pytorch_lightning", "lightning")


@contextmanager
def untouched(model: nn.Module, batch: object = None) -> Iterator[None]:
    """Restores all that the model and the batch hold, and every random state.

    Inside, gradients start as None. The copies wait in host memory.
    """
    with snapshot(model, batch) as undo:
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def snapshot(model: nn.Module, *others: object) -> ExitStack:
    """Closing it restores all but gradients that these hold, and every random state. It may be dropped."""
    found = _reachable([*model.modules(), *model.parameters(), *model.buffers(), *others])
    tensors = [item for item in found if isinstance(item, Tensor) and not item.is_meta]
    undo = ExitStack()
    for item in (*found, *distinct_storages(tensors), random, np.random):
        if restore := _restorer(item):
            undo.callback(restore)
    for device in {torch.device("cpu"), *(tensor.device for tensor in tensors)}:
        state = RandomState(None, device)
        undo.callback(state.set, state.state)
    # cuDNN's dropout state cannot be put back. Seeding it anew is exact before the first training step.
    for device in {weight.device for rnn in rnns_with_cudnn_dropout(model) for weight in rnn.parameters()}:
        undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    for parameter in model.parameters():
        undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
    return undo


def _reachable(roots: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        new = {id(item): item for item in roots if id(item) not in found and _is_state(item)}
        found |= new
        roots = [part for item in new.values() for part in _parts(item)]
    return list(found.values())


def _is_state(item: Any) -> bool:
    if isinstance(item, nn.Module | dict):
        return True
    is_machinery = type(item).__module__.startswith(_MACHINERY + _LIGHTNING) or is_compilers_own(type(item))
    return not isinstance(item, _NOT_STATE) and not is_machinery


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | tuple | set | deque):
        return list(item)
    fields = None if isinstance(item, Tensor) else getattr(item, "__dict__", None)
    return [fields] if isinstance(fields, dict) else []


def _restorer(item: Any) -> Callable[[], Any] | None:
    """Each writes only what changed, because some of these are read-only."""
    if isinstance(item, list | dict | set | deque):
        return _container_restorer(item)
    if isinstance(item, UntypedStorage):
        content = flat_view(item).to("cpu", copy=True)
        return lambda: torch.equal(flat_view(item).cpu(), content) or flat_view(item).copy_(content)
    if type(item) in PLAIN_TYPES and item.is_leaf:
        data = item.data
        return lambda: setattr(item, "data", data)
    if isinstance(item, np.ndarray) and item.flags.writeable and not isinstance(item, np.memmap):
        array = item.copy()
        return lambda: np.copyto(item, array)
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator.state
        return lambda: setattr(item.bit_generator, "state", bits)
    if isinstance(item, torch.Generator):
        saved = RandomState(item, item.device)
        return lambda: saved.set(saved.state)
    if item is np.random or isinstance(item, np.random.RandomState):
        state: Any = item.get_state()
        return lambda: item.set_state(state)
    if item is random or type(item) is random.Random:
        state = item.getstate()
        return lambda: item.setstate(state)
    return None


def _container_restorer(container: Any) -> Callable[[], None]:
    def members() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

    before, contents = members(), dict(container) if isinstance(container, dict) else list(container)

    def restore() -> None:
        now = members()
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            container.clear()
            if isinstance(container, dict):
                for key, value in contents.items():  # type: ignore[union-attr]
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(contents)

    return restore
