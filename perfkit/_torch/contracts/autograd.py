"""What perfkit assumes of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from perfkit._torch import autograd
from perfkit._torch.release import RELEASE
from perfkit._torch.tensors import tree_leaves
from perfkit.patches import Patches


def _leaf() -> Tensor:
    return torch.ones(3, requires_grad=True)


def check_nodes_are_numbered_and_the_highest_runs_first() -> None:
    number, ran = autograd.next_node_number(), []
    first, second = _leaf().sin(), _leaf().cos()
    assert [autograd.node_number(tensor.grad_fn) for tensor in (first, second)] == [number, number + 1]
    assert autograd.gradient_device(first.grad_fn, 0) == first.device
    first.register_hook(lambda _: ran.append(("first", autograd.in_backward())))
    second.register_hook(lambda _: ran.append(("second", autograd.in_backward())))
    (first + second).sum().backward()
    assert ran == [("second", True), ("first", True)] and not autograd.in_backward()


def check_a_function_and_a_transform_show() -> None:
    seen = []

    class Watching(torch.autograd.Function):
        """Records whether forward-mode differentiation is on during its forward."""

        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            seen.append(not autograd.in_custom_function())
            return tensor.clone()

    def transformed(row: Tensor) -> Tensor:
        seen.append(autograd.in_func_transform())
        return row

    Watching.apply(_leaf())
    torch.vmap(transformed)(torch.ones(2))
    assert seen == [False, True] and autograd.is_forward_ad_enabled() and not autograd.in_func_transform()
    with torch.inference_mode():
        assert not autograd.in_custom_function()


def check_every_backward_pass_is_wrapped() -> None:
    patches, creates, leaf = Patches(), [], _leaf()

    def around(
        run: Any, roots: Any, gradients: Any, retain: bool, create: bool, *args: Any, **kw: Any
    ) -> Any:
        creates.append((len(roots), create))
        return run(roots, gradients, retain, create, *args, **kw)

    autograd.wrap_backward(patches, around)
    try:
        leaf.sum().backward()
        torch.autograd.grad(leaf.sum(), leaf, create_graph=True)
    finally:
        patches.undo()
    assert creates == [(1, False), (1, True)]


def check_a_function_mode_stays_active_in_backward() -> None:
    seen = []

    class Staying(TorchFunctionMode):
        """A function mode that stays active during backward."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            if func not in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
                return func(*args, **kwargs or {})
            with self:
                return autograd.redispatch_backward(func, types, args, kwargs or {})

    leaf = _leaf()
    leaf.register_hook(torch.cos)
    with Staying():
        leaf.sum().backward()
        torch.autograd.backward(leaf.sum())
        torch.autograd.grad(leaf.sum(), leaf)
    assert seen.count(torch.cos) == 3 and (torch.autograd.backward in seen or RELEASE < (2, 11))


def check_saved_tensors_are_seen_without_unpacking() -> None:
    packed, unpacked, leaf = object(), list[object](), _leaf()
    assert any(item is leaf for item in autograd.saved_by(leaf.sin().grad_fn))
    assert autograd.top_saved_tensor_hooks() is None

    def unpack(item: object) -> Any:
        unpacked.append(item)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed, unpack):
        node = leaf.sin().grad_fn
        assert autograd.top_saved_tensor_hooks()[1] is unpack
    assert any(item is packed for item in autograd.saved_by(node)) and not unpacked


def check_a_checkpointed_block_shows_its_inputs() -> None:
    runs, given = [], _leaf() * 2

    def block(tensor: Tensor) -> Tensor:
        runs.append(autograd.is_checkpoint_hook(autograd.top_saved_tensor_hooks()[0]))
        return tensor.cos().sin()

    held = tree_leaves(autograd.saved_by(checkpoint(block, given, use_reentrant=False).grad_fn))
    assert [item.data_ptr() for item in held if isinstance(item, Tensor) and item.numel()] == [
        given.data_ptr()
    ]
    assert runs == [True]


def check_a_node_names_its_function() -> None:
    function = autograd.function_of(checkpoint(torch.cos, _leaf(), use_reentrant=True).grad_fn)
    assert "backward" in function.backward.__code__.co_names
    assert autograd.function_of(_leaf().cos().grad_fn) is None
