"""Splits any object into a pickle (its skeleton) and its tensors, so that they can travel separately."""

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
    """Pickles `data`. `stand_in` returns what to store in place of an object, or None to pickle it."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.stand_in = stand_in
    pickler.dump(data)
    return file.getvalue()


def put_together(skeleton: bytes, original: Callable[[Any], Any]) -> Any:
    """Undoes `take_apart`. It unpickles, so give it only bytes from the job's ranks, never from a file."""
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.original = original
    return unpickler.load()


def is_dense(item: Any) -> bool:
    if type(item) not in (Tensor, torch.nn.Parameter):
        return False
    return item.layout is torch.strided and not item.is_nested and not item.is_quantized


def separate(data: Any) -> tuple[bytes, list[Tensor]]:
    """Returns the skeleton of `data`, and the dense tensors that it refers to by index."""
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
    """Returns a deep copy in which no tensor is a leaf that needs a gradient.

    Unlike `deepcopy`, it copies only a slice's own elements.
    """
    skeleton, tensors = separate(data)
    copies = [tensor.detach().requires_grad_(tensor.requires_grad).clone() for tensor in tensors]
    return put_together(skeleton, copies.__getitem__)


class Spec(NamedTuple):
    """A tensor's metadata: all that a receiver needs to allocate it."""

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
        """Returns the device where it belongs on a rank that computes on `device`."""
        return CPU if self.on_host else device

    def bytes_of(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's bytes: its own memory if it is laid out as this says, or else a copy."""
        ordered = tensor.detach().resolve_conj().resolve_neg().permute(self.order).contiguous()
        return ordered.as_strided((ordered.numel(),), (1,)).view(torch.uint8)
