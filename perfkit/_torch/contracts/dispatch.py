"""What perfkit assumes of the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from perfkit._torch import dispatch
from perfkit._torch.compiler import never_compiled
from perfkit._torch.contracts.tensors import Spy
from perfkit._torch.release import RELEASE
from perfkit._torch.tensors import no_dispatch, version_of


class _Handling(dispatch.TransparentMode):
    def __init__(self, handle: Callable[[Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._handle(func)
        return func(*args, **kwargs or {})


def check_dispatch_modes_stack_and_lift() -> None:
    tensor, seen = torch.ones(2), list[Any]()
    with _Handling(seen.append) as mode:
        assert dispatch.dispatch_modes() == [mode] and dispatch.count_dispatch_modes() == 1
        with dispatch.no_dispatch_modes():
            tensor.cos()
        with no_dispatch():
            tensor.cos()
        tensor.sin()
    assert seen == [dispatch.aten_op("sin")] and isinstance(mode, dispatch.DispatchMode)


def check_compiled_code_runs_compiled_under_a_mode() -> None:
    events = []

    def backend(graph: Any, inputs: Any) -> Any:
        def run(*args: Any) -> Any:
            events.append("run")
            return graph(*args)

        events.append("compile")
        return run

    compiled = torch.compile(lambda tensor: tensor.sin() + 1, backend=backend)
    with _Handling(id):
        for _ in range(2):
            compiled(torch.ones(2))
    assert events == ["compile", "run", *(["compile"] if RELEASE < (2, 10) else []), "run"]


def check_function_modes_stack_and_lift() -> None:
    assert not dispatch.has_function_mode()
    with Spy() as spy:
        assert dispatch.function_modes() == [spy] and dispatch.top_function_mode() is spy
        with dispatch.without_top_function_mode():
            assert not dispatch.has_function_mode()
        dispatch.push_function_mode(dispatch.pop_function_mode())
        assert dispatch.has_function_mode()


def check_autocast_is_switched_off_and_back_on() -> None:
    matrix, found = torch.ones(2, 2), []

    def multiply(op: Any) -> None:
        with dispatch.callers_autocast(op):
            found.append((matrix @ matrix).dtype)

    with torch.autocast("cpu", torch.bfloat16):
        assert dispatch.is_any_autocast_enabled()
        with dispatch.no_autocast():
            assert (matrix @ matrix).dtype is torch.float32 and not dispatch.is_any_autocast_enabled()
        with _Handling(multiply):
            matrix.sin()
    assert found == [torch.bfloat16]


def check_a_handler_can_share_a_version_counter() -> None:
    tensor, views = torch.ones(2), list[Tensor]()

    def detach(op: Any) -> None:
        with dispatch.sharing_version_counters():
            views.append(tensor.detach())

    with _Handling(detach):
        tensor.sin()
    tensor.add_(1)
    assert version_of(views[0]) == version_of(tensor) == 1


def check_a_batched_backward_pass_may_draw() -> None:
    def draw(gradient: Tensor) -> None:
        with dispatch.outside_vmap():
            draws.append(torch.rand(1, generator=torch.Generator()))

    leaf, draws = torch.ones(2, requires_grad=True), list[Tensor]()
    output = leaf * 2
    output.register_hook(draw)
    torch.autograd.grad(output, leaf, torch.eye(2), is_grads_batched=True)
    assert len(draws) == 1


def check_ops_describe_themselves_and_run() -> None:
    add, ones = dispatch.aten_op("add_.Tensor"), torch.ones(2, 2)
    schema = dispatch.schema_of(add)
    assert isinstance(add, dispatch.OpOverload) and schema.name == "aten::add_" and schema.is_mutable
    assert schema.arguments[0].alias_info.is_write and schema.arguments[1].alias_info is None
    for call in (dispatch.unwrapped(add), dispatch.binding_of("add_")):
        assert call(ones.clone(), ones).sum() == 8
    assert dispatch.run_composite(dispatch.aten_op("matmul"), ones, ones).sum() == 8
    assert dispatch.binding_of("_safe_softmax")(ones * -torch.inf, 0).sum() == 0


def check_an_op_can_be_wrapped_under_autocast() -> None:
    calls, square = [], torch.eye(2)

    @contextmanager
    def counted() -> Iterator[None]:
        calls.append(True)
        yield

    with torch.autocast("cpu", torch.bfloat16):
        with dispatch.aten_overrides() as library:
            for name in dispatch.OPS_THAT_CALL_OPS:
                dispatch.wrap_under_autocast(library, name, counted)
            wrapped = torch.linalg.matrix_exp(square)
        assert torch.equal(wrapped, torch.linalg.matrix_exp(square)) and calls == [True]
