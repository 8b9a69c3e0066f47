"""`perfkit.benchmark`: measures the time and memory of one layer or model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.features import require
from perfkit.bench.turns import take_turns
from perfkit.bench.worker_pool import ProcessPool, WorkerPool
from perfkit.bench.workload import Workload, sum_of_outputs
from perfkit.core.snapshot import preserve_state
from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError
from perfkit.formats.bench_config import Settings
from perfkit.formats.bench_results import BenchmarkResult
from perfkit.formats.files import validate

__all__ = ["BenchmarkResult", "benchmark"]


def benchmark(
    module: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss_fn: Callable[[Any], Tensor] | None = None,
    forward_only: bool = False,
    runs: int = 20,
    repeats: int | None = None,
    warmup: int = 5,
    seed: int = 0,
    ranks: int = 1,
    batch_dim: int = 0,
) -> BenchmarkResult:
    """Measures the time and memory of `module.zero_grad(); loss_fn(module(*inputs, **kwargs)).backward()`.

    It runs `warmup` steps, and then times `runs` runs of `repeats` steps each. By default a run has as many
    steps as fill 10 ms, and the loss is the sum of the outputs. `forward_only` measures the call alone,
    without autograd.

    With several `ranks`, the module runs under DDP and the inputs are split along `batch_dim`, with the
    remainder on rank 0. The module, its gradients, the inputs and the random state are left unchanged.
    """
    given = {"runs": runs, "repeats": repeats, "warmup": warmup, "seed": seed, "ranks": ranks}
    settings = validate(Settings, given | {"forward_only": forward_only}, "perfkit.benchmark")
    require("benchmark")
    if not isinstance(module, nn.Module):
        raise PerfkitError(f"perfkit.benchmark got a {type(module).__name__}. Give a torch.nn.Module.")
    whole = Workload(module, inputs, dict(kwargs or {}), loss_fn or sum_of_outputs, batch_dim)
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in whole.tensors()):
        raise PerfkitError(
            f"{type(module).__name__} or its inputs have lazy or meta tensors, which hold no data. "
            "Call a lazy module once first, and put a meta tensor on a real device."
        )
    if settings.ranks > 1:
        whole.batch_size(settings.ranks)
    with preserve_state(module, tensors_in((inputs, kwargs))), _pool_for(whole, settings.ranks) as pool:
        name = type(module).__name__
        makers = {name: lambda rank, device: whole.share_of(rank, settings.ranks).to(device)}
        outcome = take_turns(pool, makers, settings)[name]
    if isinstance(outcome, BenchmarkResult):
        return outcome
    raise PerfkitError(
        f"{name} could not be benchmarked ({outcome}). "
        + (
            "Try a smaller batch."
            if outcome.status == "out of memory"
            else "Check the module and its inputs."
        )
    ) from outcome.__cause__


def _pool_for(workload: Workload, ranks: int) -> WorkerPool:
    """Returns the ranks to run on: the existing ones under `torchrun`, and otherwise new processes."""
    if ranks == 1:
        return WorkerPool()
    if not torch.distributed.is_initialized():
        return ProcessPool(ranks, workload.devices()[0], max(1, torch.get_num_threads() // ranks))
    if ranks != (size := torch.distributed.get_world_size()):
        raise PerfkitError(f"ranks={ranks}, but the process group has {size}. Use ranks={size} or ranks=1.")
    return WorkerPool(ranks)
