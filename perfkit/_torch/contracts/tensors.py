"""What perfkit assumes of tensors and storages."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfkit._torch import tensors
from perfkit._torch.release import RELEASE


class Spy(TorchFunctionMode):
    """Notes each function that it sees, and the name of each property."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func.__self__.__name__ if func.__name__ == "__get__" else func)
        return func(*args, **kwargs or {})


def check_a_view_shares_its_bases_version_and_storage() -> None:
    base = torch.zeros(4)
    view = base[1:]
    view.add_(1)
    assert tensors.version_of(base) == 1 and tensors.base_of(view) is base and tensors.base_of(base) is None
    assert tensors.is_alias_of(base, view) and not tensors.is_alias_of(base, base.clone())
    assert base.untyped_storage() is view.untyped_storage()
    assert tensors.address_of(view.untyped_storage()) == base.data_ptr()
    first, same, other = (tensors.storage_id(t.untyped_storage()) for t in (base, view, base.clone()))
    assert first == same != other


def check_a_lazy_clone_is_copied_on_a_write() -> None:
    tensor = torch.zeros(4)
    address, clone = tensor.data_ptr(), tensors.lazy_clone(tensor)
    assert tensor.sum() == 0
    assert tensors.const_address_of(tensor) == tensors.const_address_of(clone) == address
    tensor.data.add_(1)
    assert tensors.const_address_of(tensor) != tensors.const_address_of(clone) and clone.sum() == 0


def check_a_storage_counts_its_tensors() -> None:
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    assert tensors.is_used_by_a_tensor(storage)
    del tensor
    assert not tensors.is_used_by_a_tensor(storage)


def check_what_a_weak_reference_gives_may_be_kept() -> None:
    tensor, freed = torch.ones(4), list[Any]()
    plain = tensors.weak_ref(tensor.untyped_storage())
    keyed = tensors.keyed_weak_ref(tensor.untyped_storage(), lambda ref: freed.append(ref.key), "key")
    storage = keyed()
    assert tensors.is_used_by_a_tensor(storage)
    del tensor
    assert storage is plain() and storage.nbytes() == 16 and not freed
    del storage
    assert plain() is None and freed == ["key"]


def check_a_sparse_tensor_keeps_its_data_in_parts() -> None:
    sparse = torch.ones(3).to_sparse()
    assert not tensors.has_storage(sparse)
    assert [tensors.has_storage(part) for part in tensors.sparse_parts(sparse)] == [True, True]


def check_pythons_hold_is_told_from_autograds() -> None:
    if RELEASE < (2, 10):
        return
    holder = [torch.ones(2, requires_grad=True) * 2]
    reference = weakref.ref(holder[0])
    assert tensors.is_held(reference)
    saver = holder[0].sin()
    assert tensors.is_held(reference)
    holder.clear()
    assert not tensors.is_held(reference) and saver.grad_fn


def check_a_parameter_keeps_its_hooks_with_new_content() -> None:
    weight, calls = nn.Parameter(torch.zeros(2)), list[Tensor]()
    assert not tensors.gradient_hooks_of(weight)
    weight.register_hook(calls.append)
    weight.register_post_accumulate_grad_hook(calls.append)
    assert tensors.can_assign_data(weight, torch.ones(3)) and tensors.gradient_hooks_of(weight)
    restore = tensors.hooks_restorer(weight)
    weight.register_hook(calls.append)
    restore()
    tensors.swap_content(weight, torch.ones(3))
    weight.sum().backward()
    assert weight.tolist() == [1, 1, 1] and len(calls) == 2


def check_data_is_a_descriptor_of_the_base_class() -> None:
    tensor = torch.zeros(1)
    tensors.DATA.__set__(tensor, torch.ones(2))
    assert tensors.DATA.__get__(tensor).tolist() == [1, 1] and "data" not in vars(Tensor)


def check_a_wrapper_is_dispatched_in_python() -> None:
    class Wrapper(Tensor):
        """A tensor subclass with no storage of its own."""

        __torch_function__ = tensors.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            return torch.ones(7)

    wrapper = tensors.make_wrapper(Wrapper, (2, 3), dtype=torch.float32, device="cpu")
    assert wrapper.shape == (2, 3) and type(wrapper.sin()) is Tensor and wrapper.sin().shape == (7,)
    with tensors.no_dispatch():
        assert wrapper.new_empty(5).shape == (5,)


def check_what_a_function_mode_sees() -> None:
    tensor = torch.ones(2, 1)
    properties = [tensors.VERSION, tensors.BASE, tensors.GRADIENT_HOOKS, *tensors.HOOK_TABLES]
    with Spy() as spy:
        for name in properties:
            getattr(tensor, name)
        with tensors.no_torch_function():
            tensor.sin()
        nn.utils.rnn.pack_padded_sequence(tensor, [2])
    assert spy.seen[: len(properties)] == properties
    assert Tensor.sin not in spy.seen and tensors.pack_padded_sequence in spy.seen
    assert tensors.has_storage.__name__ == tensors.HAS_STORAGE
    assert tensors.can_assign_data.__name__ == tensors.CAN_ASSIGN_DATA
    assert tensors.BOOKKEEPING - {tensors.HAS_STORAGE, tensors.CAN_ASSIGN_DATA} <= set(dir(Tensor))


def check_trees() -> None:
    tree = {"a": [1, (2.0,)]}
    assert tensors.tree_leaves(tree) == [1, 2.0] and tensors.tree_map(str, tree) == {"a": ["1", ("2.0",)]}
    assert tensors.tree_map_only(int, str, tree) == {"a": ["1", (2.0,)]}


def check_accumulation_hooks_are_listed() -> None:
    weight = torch.ones(1, requires_grad=True)
    with weight.register_post_accumulate_grad_hook(print):
        assert list(tensors.accumulation_hooks_of(weight).values()) == [print]


def check_tensors_of_any_dtype_are_copied_together() -> None:
    given = [torch.ones(2), torch.tensor(3), torch.tensor([True])]
    tensors.copy_each(copies := list(map(torch.zeros_like, given)), given)
    assert all(map(torch.equal, copies, given))


def check_a_subclass_can_pass_a_call_on() -> None:
    class Counts(torch.Tensor):
        """Counts the calls that reach it."""

        calls = 0

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            cls.calls += 1
            with tensors.no_subclass_function():
                return func(*args, **kwargs or {})

    assert type(torch.ones(1).as_subclass(Counts).neg()) is torch.Tensor and Counts.calls == 1
