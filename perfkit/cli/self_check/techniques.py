"""The checks of `MemoryBudget`. Each has a model and a limit for which one technique is the fastest way."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn

import perfkit
from perfkit.cli.self_check.models import CLASSES, Batch, Task, Transformer, fit
from perfkit.cli.self_check.verdicts import ROUNDING, expect, expect_same, without_tf32
from perfkit.formats.sizes import MIB, format_size

_STEPS = 5
_WORDS, _TOKENS = 2048, (8, 64)
_WIDTH, _LAYERS = 256, 8
_GRADIENT_BYTES = 4 * _LAYERS * _WIDTH**2


def _language_model() -> Task:
    net = Transformer(vocabulary=_WORDS, width=32, layers=1, dropout=0.1)
    return Task(net, lambda _: (torch.randint(_WORDS, _TOKENS), torch.randint(_WORDS, _TOKENS)))


def _perceptron(rows: int) -> Task:
    layers = [layer for _ in range(_LAYERS) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.Tanh())]
    net = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(_WIDTH, CLASSES))
    return Task(net, lambda _: (torch.randn(rows, _WIDTH), torch.randint(CLASSES, (rows,))))


class _Recurrent(nn.Module):
    """Recompute can drop nothing of it."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, 2, batch_first=True), nn.Linear(32, CLASSES)

    def forward(self, steps: Tensor) -> Tensor:
        return self.head(self.lstm(steps)[0])


def _forecaster() -> Task:
    return Task(_Recurrent(), lambda _: (torch.randn(32, 64, 8), torch.randint(CLASSES, (32, 64))))


class _Case(NamedTuple):
    make: Callable[[], Task]
    cut: Callable[[Mapping[str, float]], float]  # the bytes to take off the peak, from a plain fit's summary


CASES = {
    "tiled_loss": _Case(_language_model, lambda _: 4 * _WORDS * _TOKENS[0] * _TOKENS[1]),
    "release_gradients": _Case(partial(_perceptron, 1024), lambda _: _GRADIENT_BYTES / 4),
    "step_in_backward": _Case(partial(_perceptron, 8), lambda _: _GRADIENT_BYTES / 2),
    "microbatches": _Case(_forecaster, lambda plain: 0.3 * plain["summary/activation_mib"] * MIB),
}


def technique(accelerator: str, name: str) -> str:
    """Checks that the technique is chosen, holds every step under the limit, and trains as plain training."""
    without_tf32()
    make, cut = CASES[name]
    train = partial(fit, make, _STEPS, accelerator=accelerator)
    before, after = perfkit.StepProfiler(), perfkit.StepProfiler()
    plain = train(callbacks=[before])
    plain_peak = before.summary["summary/peak_mib"] * MIB
    budget = perfkit.MemoryBudget(limit := int(plain_peak - cut(before.summary)))
    weights, plan = train(callbacks=[after, budget]), budget.plan
    assert plan is not None
    verdict = expect_same(weights, plain, 0.0 if plan.exactness == "bit-identical" else ROUNDING)
    expect(name in plan.techniques, f"it used {', '.join(plan.techniques) or 'no technique'} instead")
    peak = after.summary["summary/peak_mib"] * MIB
    expect(peak <= limit, f"it took {format_size(peak)} under a limit of {format_size(limit)}")
    return f"{verdict}, at {peak / plain_peak:.2f} of the whole peak"


def offload(device: str, what: str) -> str:
    """Checks that the "state" or the "activations" wait in host memory, and that no weight differs."""
    make = partial(_perceptron, 8 if what == "state" else 2048)
    train, budget = partial(fit, make, 3), perfkit.MemoryBudget("min", exact=True)
    weights, plain = (
        train(accelerator="cpu", strategy=perfkit.PlacementStrategy({"": device}), callbacks=callbacks)
        for callbacks in ([budget], [])
    )
    plan = budget.plan
    assert plan is not None
    expect(
        plan.mix.offload if what == "state" else plan.checkpointing.offloaded,
        f"the {what} stayed on the device",
    )
    return expect_same(weights, plain)


def shard_optimizer(where: dict[str, Any], backend: str) -> str:
    """Checks, on each of two ranks, that they share the optimizer's state, and get DDP's weights."""
    train = partial(fit, partial(_perceptron, 8), _STEPS, int(os.environ["RANK"]), **where)
    budget = perfkit.MemoryBudget("min", exact=True)
    weights, plain = (
        train(strategy=DDPStrategy(process_group_backend=backend), callbacks=callbacks)
        for callbacks in ([budget], [])
    )
    expect(budget.plan and "shard_optimizer" in budget.plan.techniques, "each rank kept all of the state")
    return expect_same(weights, plain)


def oom_recovery(accelerator: str) -> str:
    """Checks that a batch for which the allocator has no room runs again, and changes no weight."""
    without_tf32()
    make, requests = partial(_perceptron, 256), [2**60]

    def failing_once() -> Task:
        task = make()

        def allocate(layer: nn.Module, inputs: Batch, output: Any) -> None:
            if task.global_step == 2 and requests:  # Dropout has drawn its mask by now.
                torch.empty(requests.pop(), dtype=torch.uint8, device=output.device)

        list(task.net.children())[-1].register_forward_hook(allocate)
        return task

    train, budget = partial(fit, steps=_STEPS, accelerator=accelerator), perfkit.MemoryBudget(exact=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", perfkit.PerfkitWarning)
        weights = train(failing_once, callbacks=[budget])
    again = sum("runs again" in str(warning.message) for warning in caught)
    expect(again == 1, f"{again} batches ran again, where one ran out of memory")
    return f"{expect_same(weights, train(make))}, after a batch ran again"
