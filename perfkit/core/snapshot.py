"""Saves all that a model and other objects hold, and puts it back in place."""

from __future__ import annotations

import functools
import operator
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.data import DataLoader, Dataset

from perfkit._torch.compiler import is_compilers_own
from perfkit._torch.tensors import address_of, const_address_of, hooks_restorer, lazy_clone
from perfkit.core.modules import is_compiled
from perfkit.core.rewinding import Rewindable, is_opaque_iterator
from perfkit.core.rng import RandomState, generator_access, rnns_with_cudnn_dropout
from perfkit.core.storages import PLAIN_TYPES, can_copy_on_write, distinct_storages, flat_view

_MAX_DEPTH = 10
_NOT_STATE = (type, ModuleType, Dataset, str, bytes, int, float)
_NO_ITERATORS = (*_NOT_STATE, Tensor)
# Most of what a module holds is of these kinds, and its tables of hooks are empty. They take a short way.
_ATOMS = frozenset((type(None), bool, int, float, str))
_CONTAINERS = frozenset((dict, OrderedDict, set, list))
_MACHINERY = ("logging.", "threading.", "queue.", "torch.distributed.", "perfkit.", "mlflow.")
_LIGHTNING = ("pytorch_lightning.", "lightning.", "lightning_fabric.", "lightning_utilities.")


@contextmanager
def preserve_state(model: nn.Module, *others: object, writes_weights: bool | None = None) -> Iterator[None]:
    """Restores, on exit, all that the model and the others hold, and every random state.

    Inside, the weights' gradients start as None. The copies wait in host memory.
    """
    found = _held_by(model, others)
    with _snapshot_of(model, found, writes_weights) as undo:
        weights = list(model.parameters())
        own = set(map(id, weights))
        # A step may read the gradient of a tensor that is no weight, as adversarial training does.
        leaves = [
            t for t in found if type(t) in PLAIN_TYPES and id(t) not in own and t.requires_grad and t.is_leaf
        ]
        undo.callback(_set_each, "grad", [(tensor, tensor.grad) for tensor in (*weights, *leaves)])
        _set_each("grad", [(weight, None) for weight in weights])
        _set_each("grad", [(leaf, leaf.grad.clone()) for leaf in leaves if leaf.grad is not None])
        yield


def snapshot(model: nn.Module, *others: object, writes_weights: bool | None = None) -> ExitStack:
    """Returns a stack whose `close` restores every random state, and all that these hold but gradients.

    A tensor in host memory is copied only if it is written, and one on an accelerator is
    copied to the host. With `writes_weights`, all weights or none are copied, and the snapshot may be
    dropped instead of closed.
    """
    return _snapshot_of(model, _held_by(model, others), writes_weights)


def _held_by(model: nn.Module, others: tuple[object, ...]) -> list[Any]:
    return reachable([*model.modules(), *model.parameters(), *model.buffers(), *others])


def _snapshot_of(model: nn.Module, found: list[Any], writes_weights: bool | None) -> ExitStack:
    parameters = list(model.parameters())
    empty = [item for item in found if type(item) in _CONTAINERS and not item]
    rest = [item for item in found if type(item) not in _CONTAINERS or item]
    tensors = [item for item in rest if isinstance(item, Tensor) and not item.is_meta]
    undo = ExitStack()
    _rewind_iterators(undo, rest, found)
    weights = {id(s) for s in distinct_storages(t for t in tensors if isinstance(t, nn.Parameter))}
    # Compiled kernels ask for a writable address of all that they read.
    is_lazy, copied = not writes_weights and not is_compiled(model), []
    restorers: list[Callable[[], Any]] = []  # There are thousands, which an `ExitStack` is slow with.
    undo.callback(_call_in_reverse, restorers)
    for storage in distinct_storages(tensors):
        if writes_weights is False and id(storage) in weights:
            continue
        if is_lazy and storage.nbytes() and storage.device.type == "cpu" and can_copy_on_write(storage):
            restorers.append(
                functools.partial(_restore_if_written, storage, [lazy_clone(flat_view(storage))])
            )
        else:
            copied.append(storage)
    restorers.append(functools.partial(_empty_again, empty))
    restorers += filter(None, map(_restorer, (*rest, *copied, random, np.random)))
    restorers += map(hooks_restorer, tensors)
    for device in {torch.device("cpu"), *(tensor.device for tensor in tensors)}:
        state = RandomState(None, device)
        undo.callback(state.set, state.state)
    # cuDNN's dropout state cannot be put back. Seeding it anew is exact before the first training step.
    for device in {weight.device for rnn in rnns_with_cudnn_dropout(model) for weight in rnn.parameters()}:
        undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    undo.callback(_set_each, "requires_grad", [(weight, weight.requires_grad) for weight in parameters])
    return undo


def _call_in_reverse(calls: list[Callable[[], Any]]) -> None:
    """One that raises does not stop the others."""
    try:
        while calls:
            calls.pop()()
    finally:
        if calls:
            _call_in_reverse(calls)


def _set_each(name: str, values: list[tuple[nn.Parameter, Any]]) -> None:
    for weight, value in values:
        setattr(weight, name, value)


def _empty_again(containers: list[Any]) -> None:
    for container in filter(None, containers):
        container.clear()


def _restore_if_written(storage: UntypedStorage, saved: list[Tensor]) -> None:
    """Copies the lazy clone back if a write has parted them. It is in a list, so that it can be freed."""
    if const_address_of(live := flat_view(storage)) != const_address_of(saved[0]):
        live.copy_(saved[0])
    saved.clear()
    address_of(storage)  # Ends copy-on-write, at no cost now that nothing shares it.


def _rewind_iterators(undo: ExitStack, holders: list[Any], found: list[Any]) -> None:
    """Puts a `Rewindable` in each iterator's places. It stays only if it has something to give again."""
    entries = [
        (holder, key, item)
        for holder in holders
        if isinstance(holder, (dict, list))
        for key, item in (holder.items() if isinstance(holder, dict) else enumerate(holder))
        if type(item) not in _CONTAINERS and type(item) not in _ATOMS
        if not isinstance(item, _NO_ITERATORS) and is_opaque_iterator(item)
    ]
    if not entries:
        return
    stand_ins = {id(item): item if type(item) is Rewindable else Rewindable(item) for *_, item in entries}
    for holder, key, item in entries:
        holder[key] = stand_ins[id(item)]
    generators = [
        pair
        for item in (*found, torch.default_generator, random, np.random)
        if (pair := generator_access(item))
    ]
    for stand_in in stand_ins.values():
        stand_in.mark(generators, found)

    def end(rewinds: bool) -> None:
        for stand_in in stand_ins.values():
            stand_in.rewind() if rewinds else stand_in.keep()
        for holder, key, item in entries:
            with suppress(LookupError):
                if holder[key] is stand_ins[id(item)] and holder[key].is_idle:
                    holder[key] = holder[key].source

    if_dropped = weakref.finalize(undo, end, False)
    undo.callback(end, True)
    undo.callback(if_dropped.detach)


def reachable(roots: list[Any]) -> list[Any]:
    """Returns all that these hold, as far as it could be a step's state."""
    found: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH):
        new = {
            id(item): item
            for item in roots
            if type(item) not in _ATOMS and id(item) not in found
            if type(item) in _CONTAINERS or _is_state(item)
        }
        found |= new
        holders = (item for item in new.values() if type(item) not in _CONTAINERS or item)
        if not (roots := [part for item in holders for part in _parts(item)]):
            break
    return list(found.values())


def _is_state(item: Any) -> bool:
    if type(item) in PLAIN_TYPES or isinstance(item, (nn.Module, dict)):
        return True
    if is_opaque_iterator(item):
        return False
    kind = type(item)
    is_machinery = f"{kind.__module__}.".startswith(_MACHINERY + _LIGHTNING) or is_compilers_own(kind)
    return not isinstance(item, _NOT_STATE) and not is_machinery


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, (list, tuple, set, deque)):
        return list(item)
    if isinstance(item, DataLoader):
        return [item.generator, getattr(item.sampler, "generator", None)]
    fields = (
        None
        if isinstance(item, Tensor) and type(item) not in PLAIN_TYPES
        else getattr(item, "__dict__", None)
    )
    return [fields] if isinstance(fields, dict) else []


def _restorer(item: Any) -> Callable[[], Any] | None:
    """Returns a call that restores the item. It writes only what changed, as some items are read-only."""
    if isinstance(item, (list, dict, set, deque)):
        return container_restorer(item)
    if isinstance(item, nn.Module):
        return None
    if isinstance(item, UntypedStorage):
        content = flat_view(item).to("cpu", copy=True)
        return lambda: torch.equal(flat_view(item).cpu(), content) or flat_view(item).copy_(content)
    if type(item) in PLAIN_TYPES and item.is_leaf:
        data = item.data
        return lambda: setattr(item, "data", data)
    if isinstance(item, np.ndarray) and item.flags.writeable and not isinstance(item, np.memmap):
        array = item.copy()
        return lambda: np.copyto(item, array)
    if pair := generator_access(item):
        return functools.partial(pair[1], pair[0]())
    return None


def container_restorer(container: Any) -> Callable[[], None]:
    if isinstance(container, dict):
        return functools.partial(_restore_dict, container, list(container), list(container.values()))
    return functools.partial(_restore_items, container, list(container))


def are_the_same(now: Any, before: list[Any]) -> bool:
    """Whether the two hold the very same objects. `==` would compare tensors by value."""
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore_dict(table: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not (are_the_same(table, keys) and are_the_same(table.values(), values)):
        table.clear()
        for key, value in zip(keys, values, strict=True):
            table[key] = value


def _restore_items(container: Any, items: list[Any]) -> None:
    if not are_the_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
