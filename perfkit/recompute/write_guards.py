"""The values that one step's recipes read, and the guards that keep them valid when something writes."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from perfkit._torch.copy_on_write import is_copy_on_write
from perfkit._torch.dispatch import sharing_version_counters
from perfkit._torch.tensors import (
    base_of,
    is_used_by_a_tensor,
    keyed_weak_ref,
    lazy_clone,
    no_dispatch,
    no_torch_function,
    weak_ref,
)
from perfkit.core.storages import (
    PLAIN_TYPES,
    can_copy_on_write,
    copy_of,
    dense,
    flat_view,
    is_weight,
    lazy_copy_of,
    storages_of,
)
from perfkit.recompute import pointer_escapes, raw_access
from perfkit.recompute.checksums import fingerprint
from perfkit.recompute.values import LiveValue, ValueView, lasting_witness

SNAPSHOT_BYTES = 64 * 2**10
_LATEST_READS = 8  # more than one kernel makes


class Unrecordable(Exception):
    """An operand is of a kind that cannot be rebuilt, so the op's output is kept."""


class WriteGuards:
    """Finds the value in each storage, and saves the old contents for recipes before a write."""

    def __init__(self, is_sharded: bool) -> None:
        self._is_sharded = is_sharded  # by FSDP, which frees and refills its weights' storages
        self._snapshots = False  # whether the op being recorded reads small outside state
        # These go by id(storage).
        self._dropped: dict[int, LiveValue] = {}
        self._pinned: dict[int, weakref.ref[LiveValue]] = {}  # kept values that a recipe reads
        self._exposed: dict[int, Any] = {}  # storages that code outside torch can write at any time
        self._sharers: dict[int, list[weakref.ref[LiveValue]]] = {}  # copies on write of a weight
        # While ops go unseen: tensors over the storages that were last made copy-on-write.
        self._was_written = False
        self._marked: list[Tensor] = []
        self._given_new_data: dict[int, Tensor] = {}
        self._is_closed = False
        raw_access.listeners.add(self)

    def close(self) -> None:
        self._dropped.clear()
        self._exposed.clear()
        self._is_closed = True

    # What recipes read.

    def _note_dropped(self, storage: UntypedStorage, value: LiveValue) -> None:
        self._dropped[id(storage)] = value
        value.alive = weak_ref(storage, functools.partial(self._dropped.pop, id(storage)))

    def _source(self, tensor: Tensor, is_new: bool = False) -> ValueView:
        """Returns the tensor as a recipe's operand. No code holds the address of one that `is_new`."""
        inner = dense(tensor)
        if inner is None or tensor.is_inference():
            raise Unrecordable
        storage = inner.untyped_storage()
        if id(storage) in self._exposed:
            raise Unrecordable
        value = self._dropped.get(id(storage))
        if value is not None:
            return ValueView(value, tensor, inner, weak_ref(tensor))
        if not is_new and not storage.resizable() and _may_be_an_arrays(tensor, storage):
            raise Unrecordable
        value = self._pinned_value(storage) or self._pin(tensor, storage)
        if not value.is_original:
            return ValueView(value, tensor, inner, weak_ref(tensor))
        source = ValueView(value, tensor, inner, self._witness_of_kept(value, tensor))
        # Code may hold its address from before the step. On the host, that may be from before `fit`.
        is_old = not (is_new or self._is_sharded or _is_activation(tensor))
        if is_old and (inner.is_cpu or storage in raw_access.handed_out):
            source.fingerprint = fingerprint(inner)
        return source

    def _witness_of_kept(self, value: LiveValue, tensor: Tensor) -> Callable[[], Tensor | None]:
        """Returns a way to read the version. The value holds the tensor until a write could make a cycle."""
        if value.tensor is None and type(tensor) in PLAIN_TYPES:
            value.tensor = tensor
        if value.tensor is tensor:
            return weak_ref(tensor)
        return witness_in_handler(tensor)

    def _value_of(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue:
        return self._dropped.get(id(storage)) or self._pinned_value(storage) or self._pin(tensor, storage)

    def _pinned_value(self, storage: UntypedStorage) -> LiveValue | None:
        ref = self._pinned.get(id(storage))
        return ref() if ref else None

    def _pin(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue:
        value = LiveValue(storage, storage.nbytes())
        if self._is_sharded and is_weight(tensor):
            return value  # FSDP refills this storage before backward, so a copy on write would be wrong.
        if self._wants_snapshot(tensor, storage) or _is_small_array(tensor, storage):
            value.storage, value.is_original, value.is_snapshot = copy_of(storage), False, True
            return value
        self._pinned[id(storage)] = weakref.ref(value)
        return value

    def _wants_snapshot(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        return self._snapshots and could_be_small_state(tensor, storage)

    def _keep_after_all(self, storage: UntypedStorage) -> None:
        if value := self._dropped.pop(id(storage), None):
            value.keep(storage)
            self._pinned[id(storage)] = weakref.ref(value)

    # Writes that are announced.

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for storage in storages_of(tensor):
                self._before_storage_write(storage)

    def before_optimizer(self, weights: Iterable[Tensor]) -> None:
        """Copies the weights that recipes read, since an optimizer is about to step unrecorded."""
        for storage in (storage for weight in weights for storage in storages_of(weight)):
            if self._is_read(storage):
                self._before_storage_write(storage)

    def before_unseen_write(self, storage: UntypedStorage, may_come_later: bool) -> None:
        key = id(storage)
        if key in self._dropped or self._is_read(storage):
            self._before_storage_write(storage)
        if may_come_later and not self._is_closed:
            exposed = self._exposed
            exposed[key] = keyed_weak_ref(storage, lambda ref: exposed.pop(ref.key, None), key)

    def before_new_data(self, tensor: Tensor) -> None:
        if weakref.getweakrefcount(tensor):  # Otherwise autograd has not saved it.
            self._given_new_data[id(tensor)] = tensor

    def _is_read(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._sharers or self._pinned_value(storage) is not None

    def _on_escape(self, storage: UntypedStorage, reason: str) -> None:
        with no_dispatch():
            self.before_unseen_write(storage, may_come_later=False)

    def _before_storage_write(self, storage: UntypedStorage) -> None:
        """Keeps the old contents for recipes. Autograd reads the new ones, as in plain training."""
        key = id(storage)
        for reference in self._sharers.pop(key, ()):  # Otherwise the weight would move to a new address.
            if (sharer := reference()) is not None and sharer.storage is not None:
                sharer.storage, sharer.tensor = copy_of(sharer.storage), None
        pinned = self._pinned.pop(key, None)
        value = self._dropped.pop(key, None) or (pinned() if pinned else None)
        if value is not None:
            if value.storage is storage:
                value.storage = copy_of(storage)
            if value.saved:
                value.latest = storage
            value.forget_original()

    # Writes that nothing announces.

    def before_extension_call(self) -> None:
        """Prepares for a write to any tensor that the user still holds, as the arguments are unknown."""
        with no_torch_function(), no_dispatch():
            for value in list(self._dropped.values()):
                if (storage := value.alive()) is not None and is_used_by_a_tensor(storage):
                    self._on_escape(storage, pointer_escapes.EXTENSION)
            for value, storage in self._kept_originals():
                # After a lazy copy, a write would move the original away from a held address.
                copy = copy_of if storage in raw_access.handed_out else lazy_copy_of
                self._read_a_copy(value, storage, copy(storage))

    def before_unseen_ops(self) -> bool:
        """Makes what recipes read copy-on-write, so that any code may run until `after_unseen_ops`.

        Returns False where that would take a real copy. Call it with gradients and modes off.
        """
        marked = []
        for value, storage in self._kept_originals():
            original = value.tensor
            if original is None or original.untyped_storage() is not storage:
                original = flat_view(storage)
            if (clone := try_lazy_clone(original, storage)) is None:
                return False
            marked.append(original)
            if not _is_activation(original):
                self._sharers.setdefault(id(storage), []).append(weakref.ref(value))
            self._read_a_copy(value, storage, clone.untyped_storage())
            value.tensor = clone
        for value in list(self._dropped.values()):
            if (held := value.alive()) is not None:
                # Its recipe has the old contents, so the clone only leaves the mark that a write clears.
                marked.append(original := flat_view(held))
                if try_lazy_clone(original, held) is None:
                    return False
        self._marked = marked
        return True

    def after_unseen_ops(self) -> bool:
        """Returns whether anything that recipes read was written since `before_unseen_ops`."""
        was_written = self._notice_unseen_writes() or self._was_written
        self._marked, self._was_written = [], False
        return was_written

    def before_lazy_copy(self) -> None:
        self._was_written |= self._notice_unseen_writes()

    def _notice_unseen_writes(self) -> bool:
        with no_torch_function():
            written = [tensor.untyped_storage() for tensor in self._marked if not is_copy_on_write(tensor)]
        for storage in written:
            if id(storage) in self._dropped:
                self._before_storage_write(storage)
        return bool(written)

    def _kept_originals(self) -> list[tuple[LiveValue, UntypedStorage]]:
        values = [reference() for reference in self._pinned.values()]
        return [(v, v.storage) for v in values if v is not None and v.storage is not None and v.is_original]

    def _read_a_copy(self, value: LiveValue, storage: UntypedStorage, copy: UntypedStorage) -> None:
        self._pinned.pop(id(storage), None)
        value.storage, value.latest = copy, storage if value.saved else None
        value.forget_original()


class CopyProbe:
    """Finds kernels that ask to write what they only read, and so would copy a copy-on-write storage."""

    def __init__(self) -> None:
        self._marked: deque[Callable[[], UntypedStorage | None]] = deque(maxlen=_LATEST_READS)

    def before_read(self, storage: UntypedStorage) -> None:
        if try_lazy_clone(flat_view(storage), storage) is not None:  # The clone goes, so no copy is made.
            self._marked.append(weak_ref(storage))

    def before_write(self, storage: UntypedStorage) -> None:
        self._marked = deque((ref for ref in self._marked if ref() is not storage), maxlen=_LATEST_READS)

    def found_one(self) -> bool:
        storages = (reference() for reference in self._marked)
        return any(storage is not None and not is_copy_on_write(flat_view(storage)) for storage in storages)


def witness_in_handler(tensor: Tensor) -> Callable[[], Tensor]:
    with sharing_version_counters():
        return lasting_witness(tensor)


def could_be_small_state(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether it is cheap to copy, and could change in ways that nothing reports, such as in a hook."""
    return storage.nbytes() <= SNAPSHOT_BYTES and not tensor.requires_grad and not is_weight(tensor)


def try_lazy_clone(tensor: Tensor, storage: UntypedStorage) -> Tensor | None:
    if not can_copy_on_write(storage) or (raw_access.handed_out and storage in raw_access.handed_out):
        return None
    try:
        return lazy_clone(tensor)
    except RuntimeError:  # Its allocator does not allow that, as with pinned memory.
        return None


def _is_activation(tensor: Tensor) -> bool:
    """Whether autograd made it in this step. That is much quicker to ask than whether it is a weight."""
    if type(tensor) is nn.Parameter or not tensor.requires_grad:
        return False
    base = base_of(tensor)
    return not (tensor if base is None else base).is_leaf


def _may_be_an_arrays(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether a fixed-size storage may be NumPy's. Loaded weights and oneDNN's outputs are fixed too."""
    is_small = storage.nbytes() <= SNAPSHOT_BYTES  # and so is copied
    return not (is_small or tensor.requires_grad or is_weight(tensor) or storage.is_shared())


def _is_small_array(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether it is a small weight that a NumPy array may share its memory with."""
    return not storage.resizable() and storage.nbytes() <= SNAPSHOT_BYTES and is_weight(tensor)
