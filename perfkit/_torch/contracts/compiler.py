"""What perfkit assumes of `torch.compile`."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from perfkit._torch import compiler


def check_compiled_functions_are_known() -> None:
    assert compiler.is_compiled_function(torch.compile(lambda: None, backend="eager"))
    assert not compiler.is_compiled_function(torch.compiler.disable(lambda: None))
    assert compiler.is_compilers_own(type(torch.compile(torch.nn.Identity(), backend="eager")))
    assert compiler.MODULE in sys.modules
    assert compiler.is_loaded() and compiler.compiles_backward() is False


def check_compiling_is_announced_skipped_and_forgotten() -> None:
    starts = list[Any]()
    skipped = torch.compile(compiler.never_compiled(lambda tensor: tensor.cos()), backend="eager")
    compiled = torch.compile(lambda tensor: tensor.sin(), backend="eager")
    with compiler.on_compiling(starts.append):
        skipped(torch.ones(2))
        assert not starts
        for _ in range(2):
            compiled(torch.ones(2))
        compiler.forget_compiled_code()
        compiled(torch.ones(2))
    assert len(starts) == 2


def check_a_module_is_compiled_past_the_recompile_limit() -> None:
    class Telling(torch.nn.Module):
        """Returns zeros unless it is compiled."""

        def forward(self, tensor: Tensor) -> Tensor:
            return tensor * torch.compiler.is_compiling()

    with torch._dynamo.config.patch(recompile_limit=1), torch.compiler.set_stance(force_backend="eager"):
        assert all(compiler.compile_apart(Telling())(torch.ones(size)).all() for size in (2, 3))


def check_the_partitioner_takes_a_budget() -> None:
    budgets = []

    def choose(original: Any, graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
        budgets.append((compiler.memory_budget(), type(graph)))
        return original(graph, *args, **kwargs)

    def step(tensor: Tensor) -> Tensor:
        return tensor.sin().cos()

    with compiler.partitioning(0.5, choose):
        torch.compile(step, backend="aot_eager_decomp_partition")(torch.ones(2, requires_grad=True))
    assert budgets == [(0.5, torch.fx.Graph)]
