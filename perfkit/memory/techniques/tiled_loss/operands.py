"""Keeps a projection's input or weight as it was, since the logits are computed later, on demand."""

from __future__ import annotations

import weakref

from torch import Tensor, UntypedStorage

from perfkit._torch.tensors import const_address_of, version_of
from perfkit.errors import PerfkitError
from perfkit.recompute import raw_access
from perfkit.recompute.write_guards import try_lazy_clone


class KeptOperand:
    """It is copied only if the step goes on to write it, as it may a memory bank or class centres."""

    def __init__(self, tensor: Tensor, original: Tensor) -> None:
        """`tensor` is `original`, a view of it or a copy."""
        self.live, self._old = tensor, tensor
        self._version: int | None = None
        if (storage := tensor.untyped_storage()) is not original.untyped_storage():
            return
        raw_access.before_lazy_copy()
        if (clone := try_lazy_clone(tensor, storage)) is not None:
            self._old = clone
        else:  # It may be mapped from a file, and too large to copy at every step.
            self._version = None if tensor.is_inference() else version_of(tensor)
            before_raw_access = weakref.WeakMethod(self._before_raw_access)
            observer = lambda storage: (method := before_raw_access()) and method(storage)  # noqa: E731
            raw_access.observers.append(observer)
            weakref.finalize(self, raw_access.observers.remove, observer)

    def _before_raw_access(self, storage: UntypedStorage) -> None:
        if self._old is self.live and storage is self.live.untyped_storage():
            self._old, self._version = self.as_it_was().clone(), None

    @property
    def may_have_changed(self) -> bool:
        return const_address_of(self._old) != const_address_of(self.live)

    def as_it_was(self) -> Tensor:
        if self._version is not None and version_of(self.live) != self._version:
            raise PerfkitError(
                f"A tensor of shape {list(self.live.shape)} was changed in place while MemoryBudget still "
                "had to compute logits from it, and its memory is shared with a file or an array. Clone it "
                "once, change it after backward, or give exact=True."
            )
        return self._old
