"""Times kernels at their shards' shapes on the device at hand, through the cache on disk."""

from __future__ import annotations

import inspect
import math
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.core.optimizers import weights_of
from perfkit.core.rng import RandomState
from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.hardware import Shard, Time
from perfkit.layer_parallel.planning.layers import TracedOp
from perfkit.layer_parallel.planning.time_cache import TimeCache
from perfkit.measure.timing import median_ms, time_calls

_SAVE_EVERY_S = 5.0  # so that an interrupted run loses little
_QUICK_MS, _SLOW_MS = 10.0, 300.0
_UPDATED_ELEMENTS = 2**20, 2**24  # least and most


class ShardTimer:
    """A `Timer` that runs each kernel on the device at hand, unless the cache has its time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cache = TimeCache(describe_hardware(device), str(torch.__version__))
        self.measured = 0  # kernels that the cache lacked

    def times(
        self, shards: Sequence[Shard], on_progress: Callable[[int, int], None] | None = None
    ) -> dict[Shard, Time]:
        """Returns each shard's time. One that runs out of memory takes for ever, and is not cached."""
        known = self.cache.read()
        missing = list(dict.fromkeys(shard.kernel for shard in shards if shard.kernel not in known))
        fresh: dict[Kernel, float] = {}
        saved_at = time.monotonic()
        for done, kernel in enumerate(missing, start=1):
            known[kernel] = time_kernel(kernel, self._device)
            self.measured += 1
            if math.isfinite(known[kernel]):
                fresh[kernel] = known[kernel]
            if fresh and (done == len(missing) or time.monotonic() - saved_at > _SAVE_EVERY_S):
                self.cache.add(fresh)
                fresh, saved_at = {}, time.monotonic()
            if on_progress:
                on_progress(done, len(missing))
        return {shard: Time(known[shard.kernel]) for shard in shards}

    def traced_time(self, op: TracedOp, share: float) -> Time:
        return Time(op.ms * share)


def describe_hardware(device: torch.device) -> str:
    """Returns the device's name, with the settings that change a kernel's time."""
    if device.type == "cuda":
        backends: Any = torch.backends
        return (
            f"{torch.cuda.get_device_name(device)}, cuDNN {backends.cudnn.version()}, "
            f"benchmark {backends.cudnn.benchmark}, conv {backends.cudnn.conv.fp32_precision}, "
            f"matmul {backends.cuda.matmul.fp32_precision}"
        )
    if device.type != "cpu":
        return f"{device.type} on {platform.machine()}"
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{name or platform.processor() or platform.machine()}, {torch.get_num_threads()} threads"


def time_kernel(kernel: Kernel, device: torch.device) -> float:
    """Returns the milliseconds of forward and backward. The random state stays as it was."""
    with (
        RandomState(None, torch.device("cpu")).restored(),
        RandomState(None, device).restored(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            step = _step_of(kernel, device)
            warm_up_ms = time_calls(step, [device]).ms
            runs = 5 if warm_up_ms < _QUICK_MS else 3 if warm_up_ms < _SLOW_MS else 1
            return median_ms(step, [device], warmup=0, runs=runs)
        except OOM_TYPES as error:
            if not is_out_of_memory(error):
                raise
            return math.inf


class _Writable(torch.autograd.Function):
    """Lets an in-place op overwrite a leaf, without the copy that the real step does not make either."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _step_of(kernel: Kernel, device: torch.device) -> Callable[[], None]:
    leaves: list[Tensor] = []

    def tensor(shape: Sequence[int], needs_gradient: bool, noisy: bool = False) -> Tensor:
        made = torch.empty(tuple(shape), dtype=getattr(torch, kernel.dtype), device=device)
        (made.uniform_(-1, 1) if noisy else made.fill_(0.01)).requires_grad_(needs_gradient)
        leaves.extend([made] if needs_gradient else [])
        return made

    forward = _forward_of(kernel, tensor)
    output_gradient = tensor(kernel.output_shape, False)

    def step() -> None:
        output = forward()
        if leaves:
            torch.autograd.grad(output, leaves, output_gradient)

    return step


def _forward_of(kernel: Kernel, tensor: Callable[..., Tensor]) -> Callable[[], Tensor]:
    op, channels = kernel.op, kernel.shape[1]
    if op == "cat":
        sizes = [len(range(part, channels, kernel.groups)) for part in range(kernel.groups)]
        parts = [tensor((kernel.shape[0], size, *kernel.shape[2:]), kernel.input_gradient) for size in sizes]
        return lambda: torch.cat(parts, 1)
    x = tensor(
        kernel.shape, kernel.input_gradient, noisy=op == "max_pool"
    )  # Its branches depend on the data.
    if kernel.filters:
        weight = tensor(kernel.weight_shape, kernel.weight_gradient)
        bias = tensor([kernel.filters], kernel.weight_gradient) if kernel.bias else None
        if op == "linear":
            return lambda: F.linear(x, weight, bias)
        return lambda: F.conv2d(
            x, weight, bias, kernel.stride, kernel.padding, kernel.dilation, kernel.groups
        )
    if op == "batch_norm":
        if (
            math.prod(kernel.shape) == channels
        ):  # Torch refuses statistics of one sample, which a shard may be.
            return lambda: x * 2
        state = [tensor([channels], index > 1 and kernel.weight_gradient) for index in range(4)]
        return lambda: F.batch_norm(x, state[0], state[1], state[2], state[3], kernel.batch_statistics)
    simple: dict[str, Callable[[], Tensor]] = {
        "max_pool": lambda: F.max_pool2d(x, kernel.window, kernel.stride, kernel.padding, kernel.dilation),
        "avg_pool": lambda: F.avg_pool2d(x, kernel.window, kernel.stride, kernel.padding),
        "adaptive_pool": lambda: F.adaptive_avg_pool2d(x, kernel.window),
        "dropout": lambda: F.dropout(x),
        "scale": lambda: x * 2,
        "copy": x.clone,
    }
    if op in simple:
        return simple[op]
    other = [tensor(kernel.shape, False)] if op in ("add", "add_") else []
    function = getattr(torch.ops.aten, op)
    return lambda: function(_Writable.apply(x) if op.endswith("_") else x, *other)


def update_bandwidth(optimizer: torch.optim.Optimizer, device: torch.device) -> float | None:
    """Returns the bytes of weights that such an optimizer updates in a millisecond, or None if unknown."""
    weights = weights_of(optimizer)
    if not weights:
        return None
    largest = max(weights, key=Tensor.numel)
    count = min(max(largest.numel(), _UPDATED_ELEMENTS[0]), _UPDATED_ELEMENTS[1])
    stand_in = torch.ones(count // 1024, 1024, dtype=largest.dtype, device=device, requires_grad=True)
    stand_in.grad = torch.ones_like(stand_in)
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.param_groups[0].items() if name in accepted}
    try:
        twin = type(optimizer)(**{**settings, "params": [stand_in]})
        return stand_in.nbytes / median_ms(twin.step, [device], runs=3)
    except Exception:  # Users' optimizers take all kinds of arguments, and some need a closure.
        return None
