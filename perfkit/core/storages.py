"""The storage behind a tensor: finding it, viewing it whole, and copying it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.tensors import base_of, has_storage, lazy_clone, sparse_parts

PLAIN_TYPES = (Tensor, nn.Parameter)
_STRIDED = torch.strided


def storages_of(tensor: Tensor) -> Iterator[UntypedStorage]:
    """Yields the storages of a tensor's data, looking through wrapper subclasses and sparse layouts."""
    if type(tensor) not in PLAIN_TYPES and hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from storages_of(inner)
    elif (layout := tensor.layout) is _STRIDED:
        if has_storage(tensor) and (type(tensor) in PLAIN_TYPES or _holds_own_data(tensor)):
            yield tensor.untyped_storage()
    elif layout is torch.sparse_coo:
        for part in sparse_parts(tensor):
            yield from storages_of(part)


def _holds_own_data(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def distinct_storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return list({id(storage): storage for tensor in tensors for storage in storages_of(tensor)}.values())


def dense(tensor: Tensor) -> Tensor | None:
    """Returns the plain strided tensor that `tensor` is or merely wraps; None for any other kind."""
    if type(tensor) in PLAIN_TYPES:
        unusual = tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg()
        return None if unusual or tensor.layout is not _STRIDED else tensor
    # Ops on torch.distributed's wrappers may communicate.
    if not hasattr(tensor, "__tensor_flatten__") or type(tensor).__module__.startswith("torch.distributed"):
        return None
    names, _ = tensor.__tensor_flatten__()
    inner = getattr(tensor, names[0]) if len(names) == 1 else None
    if inner is None or type(inner) not in PLAIN_TYPES or dense(inner) is None:
        return None
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else None


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)


def leaves_under(roots: Iterable[Tensor]) -> list[Tensor]:
    """Returns the tensors that backward from `roots` would give a gradient."""
    seen = {root.grad_fn for root in roots} - {None}
    pending: list[Any] = list(seen)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]  # type: ignore[union-attr]


def flat_view(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Returns a whole storage as one row of `dtype`."""
    count = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (count,), (1,))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return flat_view(storage).clone().untyped_storage()


def can_copy_on_write(storage: UntypedStorage) -> bool:
    """Whether torch alone owns the memory, and shares it with no array, file or other process."""
    if storage.device.type == "cpu":
        return storage.resizable() and not storage.is_shared()
    return storage.device.type == "cuda" and storage.resizable()


def lazy_copy_of(storage: UntypedStorage) -> UntypedStorage:
    """Returns a copy that takes memory only once either may be written, where that is possible."""
    return (
        lazy_clone(flat_view(storage)).untyped_storage() if can_copy_on_write(storage) else copy_of(storage)
    )


def put_back(tensor: Tensor, copy: Tensor) -> None:
    """Gives a tensor the value of an earlier copy, in its own memory if that still fits."""
    if (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype):
        tensor.data.copy_(copy)
    else:
        tensor.data = copy.clone()
