"""What perfkit assumes of optimizers, and of gradients' hooks."""

from __future__ import annotations

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from perfkit._torch import optimizers


def check_step_hooks_are_found() -> None:
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

    def hook(*_: object) -> None:
        return None

    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(hook):
            assert optimizers.has_step_hooks(optimizer, lambda found: found is hook)
        assert not optimizers.has_step_hooks(optimizer, lambda found: found is hook)


def check_a_step_can_run_below_its_hooks() -> None:
    weight, calls = torch.ones(1, requires_grad=True), []
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(1)
    optimizer.register_step_pre_hook(lambda *_: calls.append(True))
    optimizers.step_below_hooks(optimizer)(optimizer)
    assert weight.item() < 1 and not calls
