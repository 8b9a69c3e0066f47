"""Keeps other code from mistaking a rank's shard of a weight, or of its gradient, for the whole."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import BASE, GRADIENT_HOOKS, HAS_STORAGE, tree_leaves, tree_map
from perfkit.core.source_lines import refuse_call
from perfkit.layer_parallel.runtime.split_tensor import FACTS, SIZES, as_plain_tensors, name_of

# They mean the same for a part as for the whole, or ask about memory.
_HARMLESS = FACTS | {
    *("zero_", "detach_", "requires_grad_", "register_post_accumulate_grad_hook", "backward"),
    *("untyped_storage", HAS_STORAGE, BASE, GRADIENT_HOOKS, "__hash__", "__dir__"),
}


class Owner(Protocol):
    """What a guarded tensor needs of its `WeightShard`."""

    name: str
    whole_meta: Tensor

    def whole_for_reader(self, part: Tensor) -> Tensor: ...


class GuardedTensor(Tensor):
    """A shard that gathers the whole tensor when other code reads its values."""

    perfkit_owner: Owner

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_set) = kwargs or {}, name_of(func)
        guarded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GuardedTensor)]
        if func is torch.autograd.grad:
            raise refuse_call(
                f"torch.autograd.grad cannot return the gradient of {guarded[0].perfkit_owner.name!r}, which "
                'is sharded over the ranks. Split its module by "sample".'
            )
        if name in SIZES:
            return func(guarded[0].perfkit_owner.whole_meta, *args[1:], **kwargs)
        if name == "__repr__":
            return f"<this rank's shard of {guarded[0].perfkit_owner.name}>"
        if name in _HARMLESS or (name == "grad" and (not is_set or args[-1] is None)):
            with as_plain_tensors():
                result = func(*args, **kwargs)
            if name == "grad" and result is not None:
                guard(result, guarded[0].perfkit_owner)
            return result
        args, kwargs = tree_map(_whole, (args, kwargs))
        return func(*args, **kwargs)


class GuardedParameter(GuardedTensor, nn.Parameter):
    """A `GuardedTensor` that is a parameter. Copies and pickles of it are whole."""

    def __deepcopy__(self, memo: Any) -> Any:
        return nn.Parameter(_whole(self).detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _whole(item: Any) -> Any:
    return item.perfkit_owner.whole_for_reader(item) if isinstance(item, GuardedTensor) else item


def guard(tensor: Tensor, owner: Owner) -> None:
    """Changes the tensor's class in place, so that optimizers and the user's references go on working."""
    tensor.__class__ = GuardedParameter if isinstance(tensor, nn.Parameter) else GuardedTensor
    vars(tensor)["perfkit_owner"] = owner


def unguard(tensor: Tensor | None) -> None:
    if isinstance(tensor, GuardedTensor):
        del vars(tensor)["perfkit_owner"]
        tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor  # type: ignore[assignment]
