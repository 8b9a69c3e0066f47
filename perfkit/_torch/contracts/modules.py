"""What perfkit assumes of modules and optimizers."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import nn

from perfkit._torch import modules
from perfkit.patches import Patches


def check_a_modules_tables_and_kinds() -> None:
    norm = nn.BatchNorm1d(2)
    assert modules.buffers_of(norm) is vars(norm)[modules.BUFFERS]
    assert modules.buffers_of(norm)["running_mean"] is norm.running_mean
    assert modules.children_of(nn.Sequential(norm)) == {"0": norm}
    assert modules.parameters_of(norm)["weight"] is norm.weight
    assert isinstance(norm, modules.BatchNorm) and not isinstance(nn.InstanceNorm1d(2), modules.BatchNorm)
    assert isinstance(nn.InstanceNorm1d(2), modules.NormWithStatistics)
    assert modules.initialiser_of(norm) and modules.initialiser_of(nn.MultiheadAttention(2, 1))
    assert modules.moves_itself(nn.LSTM(1, 1)) and not modules.moves_itself(norm)


def check_a_running_module_is_on_the_stack() -> None:
    class Finder(nn.Module):
        """Returns the modules whose calls are on the stack."""

        def forward(self) -> list[Any]:
            frames = (entry.frame for entry in inspect.stack(0))
            return [frame.f_locals["self"] for frame in frames if frame.f_code is modules.MODULE_CALL]

    finder = Finder()
    assert finder() == [finder]


def check_calls_are_rerouted_with_their_hooks() -> None:
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    undo = modules.reroute_calls(module, lambda call, args, kwargs: 10 * call(*args, **kwargs))
    assert module(1) == 20 and copy.deepcopy(module)(1) == 2 and modules.REROUTED_CALL in vars(module)
    undo()
    assert module(1) == 2 and not modules.is_compiled(module)


def check_compiled_modules_are_known() -> None:
    in_place = nn.Identity()
    in_place.compile(backend="eager")
    wrapped: Any = torch.compile(nn.Identity(), backend="eager")
    assert modules.is_compiled(in_place) and modules.is_compiled(wrapped)


def check_an_optimizers_hook_can_come_first() -> None:
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("users"))
    modules.hook_first_after_step(optimizer, lambda *_: calls.append("ours"))
    optimizer.step()
    assert calls == ["ours", "users"] and modules.takes_hooks(optimizer)


def check_clipping_uses_the_wrapped_norm() -> None:
    weight, patches = nn.Parameter(torch.ones(1)), Patches()
    weight.grad = torch.ones(1)
    modules.wrap_total_norm(patches, lambda norm, *args, **kwargs: 4 * norm(*args, **kwargs))
    try:
        assert nn.utils.clip_grad_norm_([weight], 2.0) == 4 and abs(weight.grad - 0.5) < 1e-3
    finally:
        patches.undo()


def check_a_scaler_follows_the_wrapped_overflow_check() -> None:
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", 4.0)
    modules.wrap_overflow_check(Patches(), scaler, lambda *_: {weight.device: torch.ones(())})
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], 1.0))
    scaler.update()
    assert weight == 1 and scaler.get_scale() == 2


def check_forward_hooks_are_listed() -> None:
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    assert modules.forward_hooks_of(module) == [print, print]
    module.register_full_backward_pre_hook(print)
    module.register_full_backward_hook(print)
    assert [list(table.values()) for table in modules.hook_tables_of(module)] == [[print]] * 4
