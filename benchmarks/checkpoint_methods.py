"""perfkit and its peers, each training a copy of one workload, in turns."""

import contextlib
import copy
import ctypes
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch._functorch.config
from checkpoint_remat import MARKINGS, mark
from checkpoint_workloads import Workload, blocks_of
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from perfkit import BudgetError
from perfkit.core.devices import synchronize
from perfkit.measure.memory import MemoryMeter
from perfkit.memory.budget import Budget
from perfkit.memory.controller import Controller, TrainingContext
from perfkit.memory.limits import StepLimits
from perfkit.recompute.mode_workarounds import ALL_OPS, with_workarounds
from perfkit.recompute.recording import pause_recording, ready_for_any_step

aten = torch.ops.aten
_DEAR_OPS = [
    aten.convolution.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


def keep_freed_memory() -> None:
    """As a GPU's caching allocator does, so that page faults are not what is timed."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


class Plain:
    name = "plain"

    def __init__(self, work: Workload, share: float) -> None:
        self.work, self.share = work, share
        self.model = self.callable = copy.deepcopy(work.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def forward_and_backward(self) -> None:
        self.work.loss(self.callable, *self.work.batch).backward()

    def step(self, seed: int) -> float:
        torch.manual_seed(seed)
        start = time.perf_counter()
        self.optimizer.zero_grad(set_to_none=False)
        self.forward_and_backward()
        self.optimizer.step()
        synchronize([self.work.batch[0].device])
        return time.perf_counter() - start

    def activation_peak(self, seed: int) -> int:
        meter = MemoryMeter(self.model)
        meter.start()
        self.step(seed)
        return meter.stop().activation_bytes[str(self.work.batch[0].device)]


class PerBlock(Plain):
    name = "per-block"
    options: dict = {}  # noqa: RUF012

    def __init__(self, work: Workload, share: float) -> None:
        super().__init__(work, share)
        for block in blocks_of(self.model):
            block.forward = functools.partial(self._recomputed, block.forward)

    def _recomputed(self, forward: Callable, *args: object, **kwargs: object) -> object:
        as_now = [list(arg) if isinstance(arg, list) else arg for arg in args]  # DenseNet's list grows.
        return checkpoint(forward, *as_now, use_reentrant=False, **self.options, **kwargs)


class Selective(PerBlock):
    name = "selective"
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(_DEAR_OPS, True)}  # noqa: RUF012


class Remat(Plain):
    """`torch_remat`, under the quickest marking that reaches the memory, or else the smallest."""

    name = "torch_remat"

    def __init__(self, work: Workload, share: float) -> None:
        super().__init__(work, share)
        limit, ranks = share * self._tried(None)[0], {}
        for marking in MARKINGS:
            with contextlib.suppress(RuntimeError):  # It refuses an in-place op on a saved output.
                peak, seconds = self._tried(marking)
                ranks[marking] = max(peak, limit), seconds
        self.marking = min(ranks, key=ranks.__getitem__)
        mark(self.model, self.marking)

    def _tried(self, marking: str | None) -> tuple[int, float]:
        trial = Plain(self.work, self.share)
        if marking:
            mark(trial.model, marking)
        seconds = min(trial.step(seed) for seed in range(3))
        return trial.activation_peak(0), seconds


class Compiled(Plain):
    name = "compile"

    def __init__(self, work: Workload, share: float) -> None:
        super().__init__(work, share)
        torch.compiler.reset()
        self.callable = torch.compile(self.model)

    def forward_and_backward(self) -> None:
        with torch._functorch.config.patch(activation_memory_budget=self.share):
            super().forward_and_backward()


class Perfkit(Plain):
    """ActivationCheckpointing's own controller, without a Trainer, so that it can take turns."""

    name = "perfkit"

    def __init__(self, work: Workload, share: float) -> None:
        super().__init__(work, share)
        self.controller = Controller(StepLimits(Budget(share)), TrainingContext(self.model))

    def step(self, seed: int) -> float:
        # A fit installs its workarounds once. Here they come and go untimed, so as not to slow the peers.
        with with_workarounds(ALL_OPS, pause_recording):
            return super().step(seed)

    def forward_and_backward(self) -> None:
        with self.controller.begin(self.work.batch) as step:
            super().forward_and_backward()
        try:
            self.controller.finish(step)
        except BudgetError:  # The row is published as lost, with the least plan's figures.
            self.controller.replanner.may_refuse = False
            self.controller.finish(step)


METHODS = {method.name: method for method in (Perfkit, PerBlock, Selective, Compiled, Remat)}
INSTALLED = [name for name in METHODS if name != Remat.name or importlib.util.find_spec(name)]


@dataclass
class Result:
    memory: float  # the activation peak, as a share of plain's
    time: float  # the median of paired ratios to plain
    exact: bool  # weights and buffers
    activation_bytes: int
    step_ms: float


@ready_for_any_step()
def compare(
    work: Workload, share: float, names: list[str], rounds: int
) -> tuple[dict[str, Result], dict[str, Plain]]:
    methods = {"plain": Plain(work, share)} | {name: METHODS[name](work, share) for name in names}
    peaks, seconds = {}, {name: [] for name in methods}
    device = work.batch[0].device
    for name, method in methods.items():
        for _ in range(2 if device.type == "cpu" else 3):  # to trace and to check; a GPU's first is too cold
            method.step(0)
        peaks[name] = method.activation_peak(1)
    for seed in range(2, 2 + rounds):
        for name in list(methods)[:: 1 if seed % 2 else -1]:
            seconds[name].append(methods[name].step(seed))
    plain_state = methods["plain"].model.state_dict()
    results = {
        name: Result(
            peaks[name] / peaks["plain"],
            statistics.median(
                ours / plain for ours, plain in zip(seconds[name], seconds["plain"], strict=True)
            ),
            all(torch.equal(value, plain_state[key]) for key, value in method.model.state_dict().items()),
            peaks[name],
            1e3 * statistics.median(seconds[name]),
        )
        for name, method in methods.items()
    }
    return results, methods
