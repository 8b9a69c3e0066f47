"""The internals of tensors and storages, and trees of tensors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.release import RELEASE, private

version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
gradient_hooks_of: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
accumulation_hooks_of: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
storage_id: Callable[[UntypedStorage], int] = attrgetter("_cdata")  # the address of its C++ object
DATA = private("torch._C:TensorBase.data")  # the descriptor of `tensor.data`
address_of = private("torch._C:StorageBase.data_ptr")  # whatever `UntypedStorage.data_ptr` has become
const_address_of = private("torch._C:_data_address")  # of a tensor's storage, which stays copy-on-write
lazy_clone = private("torch:_lazy_clone")  # The two share their memory until either may be written.
has_storage = private("torch._C:_has_storage")
is_alias_of = private("torch._C:_is_alias_of")
can_assign_data = private("torch:_has_compatible_shallow_copy_type")
make_wrapper = private("torch:Tensor._make_wrapper_subclass")
no_torch_function = private("torch._C:DisableTorchFunction")
no_subclass_function = private("torch._C:DisableTorchFunctionSubclass")  # Modes stay on.
no_dispatch = private("torch._C:_DisableTorchDispatch")
disabled_torch_function = private("torch._C:_disabled_torch_function_impl")
pack_padded_sequence = private("torch:_pack_padded_sequence")
copy_each = private("torch:_foreach_copy_")
tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map = private("torch.utils._pytree:tree_map")
tree_map_only = private("torch.utils._pytree:tree_map_only")

# The names under which `__torch_function__` sees torch's own questions about a tensor.
VERSION, BASE, HAS_STORAGE, GRADIENT_HOOKS = "_version", "_base", "_has_storage", "_backward_hooks"
HOOK_TABLES = (GRADIENT_HOOKS, "_post_accumulate_grad_hooks")
CAN_ASSIGN_DATA = "_has_compatible_shallow_copy_type"
BOOKKEEPING = frozenset((VERSION, BASE, HAS_STORAGE, CAN_ASSIGN_DATA, *HOOK_TABLES, "_grad", "_is_view"))


class _OwningRef(weakref.KeyedRef):
    """In torch 2.9, C++ owns what Python has let go of, until `_fix_weakref` takes it back."""

    __slots__ = ()

    def __new__(cls, target: Any, callback: Any = None, key: Any = None) -> Any:
        return super().__new__(cls, target, callback, key)

    def __init__(self, target: Any, callback: Any = None, key: Any = None) -> None:
        super().__init__(target, callback, key)

    def __call__(self) -> Any:
        if (target := super().__call__()) is not None:
            with no_torch_function():
                target._fix_weakref()
        return target


# Weak references to a tensor or a storage, as `weakref.ref` and `weakref.KeyedRef` make them.
weak_ref: Any = weakref.ref if RELEASE >= (2, 10) else _OwningRef
keyed_weak_ref: Any = weakref.KeyedRef if RELEASE >= (2, 10) else _OwningRef


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


def is_used_by_a_tensor(storage: UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) > 1


def is_held(reference: weakref.ref[Tensor]) -> bool:
    """Whether Python holds the tensor, as opposed to autograd alone. It needs torch 2.10."""
    tensor, unheld = reference(), object()
    if tensor is None:
        return False
    # What a local variable and a call add to the count depends on Python's version.
    references = sys.getrefcount(tensor) - sys.getrefcount(unheld)
    with no_torch_function():
        return references > (tensor._use_count() > 1)  # type: ignore[attr-defined]  # C++ takes one too.


def hooks_restorer(tensor: Tensor) -> Callable[[], None]:
    """A function that gives the tensor the gradient hooks that it has now."""
    with no_torch_function():
        before = [dict(getattr(tensor, table) or {}) for table in HOOK_TABLES]

    def restore() -> None:
        with no_torch_function():
            for table, hooks in zip(HOOK_TABLES, before, strict=True):
                if (now := getattr(tensor, table)) is not None and now != hooks:
                    now.clear()
                    now.update(hooks)

    return restore


def swap_content(parameter: Tensor, data: Tensor) -> None:
    """Gives a parameter or a buffer another kind of tensor as its content.

    `torch.utils.swap_tensors` would drop the user's hooks and attributes. It also refuses an RNN's
    weights, and any weight that a graph still refers to, as one does after a failed step.
    """
    other = nn.Parameter(data, parameter.requires_grad) if isinstance(parameter, nn.Parameter) else data
    internal = {*vars(parameter.data), "_is_param"}
    attributes = {name: value for name, value in vars(parameter).items() if name not in internal}
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = vars(other) | attributes, vars(parameter)
    torch._C._swap_tensor_impl(parameter, other)
    # Setting them again registers them with the new content.
    parameter._backward_hooks, parameter._post_accumulate_grad_hooks = hooks
