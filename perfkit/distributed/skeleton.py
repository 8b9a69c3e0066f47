"""Any object as a skeleton and its tensors, so that each can travel its own way between ranks."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")


# Subclasses, since Python 3.13.0 does not let these be assigned on its own classes.
class _Pickler(pickle.Pickler):
    stand_in: Callable[[Any], Any]

    def persistent_id(self, item: Any) -> Any:
        return self.stand_in(item)


class _Unpickler(pickle.Unpickler):
    original: Callable[[Any], Any]

    def persistent_load(self, note: Any) -> Any:
        return self.original(note)


def take_apart(data: Any, stand_in: Callable[[Any], Any]) -> bytes:
    """`stand_in` gives what to note in an object's place, or None for an object that is plain data."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.stand_in = stand_in
    pickler.dump(data)
    return file.getvalue()


def put_together(skeleton: bytes, original: Callable[[Any], Any]) -> Any:
    """Only for what a rank of the same job has just taken apart, never for a file."""
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.original = original
    return unpickler.load()


def is_dense(item: Any) -> bool:
    if type(item) not in (Tensor, torch.nn.Parameter):
        return False
    return item.layout is torch.strided and not item.is_nested and not item.is_quantized


def separate(data: Any) -> tuple[bytes, list[Tensor]]:
    indices: dict[int, int] = {}
    tensors: list[Tensor] = []

    def stand_in(item: Any) -> int | None:
        if not is_dense(item):
            return None
        if id(item) not in indices:
            indices[id(item)] = len(tensors)
            tensors.append(item)
        return indices[id(item)]

    return take_apart(data, stand_in), tensors


def fresh_copy(data: Any) -> Any:
    """Unlike `deepcopy`, it copies only a slice's own elements. No copy is a leaf that needs a gradient."""
    skeleton, tensors = separate(data)
    copies = [tensor.detach().requires_grad_(tensor.requires_grad).clone() for tensor in tensors]
    return put_together(skeleton, copies.__getitem__)


class Spec(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory, which kernels are chosen by
    on_host: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        order = tuple(range(tensor.dim()))
        if not tensor.is_contiguous():
            by_stride = tuple(sorted(order, key=lambda dim: -tensor.stride()[dim]))
            order = by_stride if tensor.permute(by_stride).is_contiguous() else order
        return cls(tuple(tensor.shape), tensor.dtype, order, tensor.is_cpu)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def home(self, device: torch.device) -> torch.device:
        """Where it belongs on a rank that computes on `device`."""
        return CPU if self.on_host else device

    def bytes_of(self, tensor: Tensor) -> Tensor:
        """The tensor's own memory, where it is laid out as this says, and otherwise a copy."""
        ordered = tensor.detach().resolve_conj().resolve_neg().permute(self.order).contiguous()
        return ordered.as_strided((ordered.numel(),), (1,)).view(torch.uint8)
