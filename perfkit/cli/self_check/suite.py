"""Chooses the checks for this machine's devices, and runs each in processes of its own."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, Literal

import torch

from perfkit._torch.features import why_too_old
from perfkit.cli.self_check import models, one_process, techniques, two_ranks
from perfkit.cli.self_check.processes import ProcessFailed, run_apart
from perfkit.cli.self_check.verdicts import Skipped
from perfkit.core.devices import accelerators
from perfkit.tracking.installed import has_mlflow

_PACKAGES = ("perfkit", "torch", "pytorch-lightning", "lightning", "mlflow", "numpy", "numba")


@dataclass(frozen=True)
class Check:
    """One line of `perfkit check`: a function that returns what it found, and the ranks it runs on."""

    name: str
    run: Callable[[], str | Skipped]
    skip_reason: str | None = None
    ranks: int = 1
    nodes: int = 1


@dataclass(frozen=True)
class CheckResult:
    """How a check ended."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0
    output: str = ""  # A failure's last output and traceback.

    def __str__(self) -> str:
        return f"{self.status:<8}{self.name}: {self.detail}"


def describe_machine() -> dict[str, Any]:
    """Returns the platform, the packages' versions and the devices, for a bug report."""
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    names = {
        str(device): torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        for device in accelerators()
    }
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: installed.get(name) for name in _PACKAGES} | {"torch": str(torch.__version__)},
        "devices": {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads", **names},
    }


def checks_for(devices: list[str]) -> list[Check]:
    """Returns the checks for these accelerators. Unless they are CUDA or MPS, training runs on the CPU."""
    kind = torch.device(devices[0]).type if devices else "cpu"
    kind = kind if kind in ("cuda", "mps") else "cpu"
    gpus = len(devices) if kind == "cuda" else 0
    no_mlflow = None if has_mlflow() else "MLflow is not installed"
    return [
        Check("torch's internals", one_process.contracts),
        *_on_one_device(kind),
        *placement_checks(devices),
        *_on_two_ranks(gpus),
        Check("mlflow_logger", one_process.logger, no_mlflow),
    ]


def _on_one_device(kind: str) -> Iterator[Check]:
    yield Check(f"StepProfiler on {kind}", partial(one_process.profiler, kind))
    name, train = f"ActivationCheckpointing on {kind}", partial(one_process.checkpointing, kind)
    yield Check(f"{name}, ResNet", partial(train, models.resnet))
    yield Check(f"{name}, transformer", partial(train, models.transformer))
    yield Check(f"{name}, bf16-mixed", partial(train, models.transformer, precision="bf16-mixed"))
    yield Check(f"{name}, LSTM with verify=True", partial(train, models.lstm, verify=True))
    searching = partial(train, models.resnet, benchmark=True, deterministic=None)
    yield Check(f"{name}, cudnn.benchmark", searching, None if kind == "cuda" else "it needs CUDA")
    name, unmeasured = f"MemoryBudget on {kind}", "MPS reports no allocations" if kind == "mps" else None
    for technique in techniques.CASES:
        yield Check(f"{name}, {technique}", partial(techniques.technique, kind, technique), unmeasured)
    yield Check(f"{name}, after an OOM", partial(techniques.oom_recovery, kind), unmeasured)
    yield Check(f"benchmark on {kind}", partial(one_process.layer_benchmark, kind))


def placement_checks(devices: list[str]) -> Iterator[Check]:
    """Yields the checks that use two devices in one process, for these accelerators."""
    one_device = None if devices else "it needs a second device"
    with_host = ["cpu", *devices[:1]]
    for pair in [with_host, *([devices[:2]] if len(devices) > 1 else [])]:
        yield Check(
            f"PlacementStrategy on {' and '.join(pair)}", partial(one_process.placement, pair), one_device
        )
    for what in ("state", "activations"):
        check = partial(techniques.offload, with_host[-1], what)
        yield Check(f"MemoryBudget on {with_host[-1]}, offload of {what}", check, one_device)
    some = devices[:2] if len(devices) > 1 else with_host
    where = " and ".join(some)
    yield Check(f'PlacementStrategy("auto") on {where}', partial(one_process.placement_search, some))
    yield Check(f"PlacementTuner on {where}", partial(one_process.placement_tuner, some), one_device)


def _on_two_ranks(gpus: int) -> Iterator[Check]:
    # With one GPU, the ranks pose as two nodes to share it, and use gloo because NCCL refuses to share.
    backend, nodes = "nccl" if gpus > 1 else "gloo", 2 if gpus == 1 else 1
    where = {"accelerator": "cuda" if gpus else "cpu", "devices": 2 // nodes, "num_nodes": nodes}
    no_distributed = None if torch.distributed.is_available() else "this torch has no torch.distributed"

    def check(feature: str, variant: str, function: Callable[..., str], *arguments: Any) -> Check:
        name = f"{feature} on 2 {where['accelerator']} ranks over {backend}, {variant}"
        skip_reason = no_distributed or (why_too_old(feature) if feature != "DDP" else None)
        return Check(name, partial(function, where, backend, *arguments), skip_reason, 2, nodes)

    yield check("DDP", "with both callbacks", two_ranks.ddp)
    yield check("DDP", "shard_optimizer", techniques.shard_optimizer)
    yield check("PipelineStrategy", "1f1b with the tuner", two_ranks.pipeline, "1f1b", "tuner")
    yield check(
        "PipelineStrategy", "interleaved with recompute", two_ranks.pipeline, "interleaved", "checkpointing"
    )
    yield check("PipelineStrategy", "zero-bubble", two_ranks.pipeline, "zero-bubble")
    splits = {"net.0": "height", "net.2": "filter", "net.6": "channel", "net.8": "sample"}
    yield check("LayerParallelStrategy", "by a mapping", two_ranks.layer_parallel, splits)
    last = check("LayerParallelStrategy", "auto", two_ranks.layer_parallel, "auto")
    yield last
    if gpus < 2:
        yield replace(last, name="The strategies over nccl", skip_reason="it needs two GPUs")


def run(check: Check, seconds: float = 180) -> CheckResult:
    """Runs a check in processes of its own. It fails if it takes longer than `seconds`."""
    if check.skip_reason:
        return CheckResult(check.name, "skipped", check.skip_reason)
    began = time.monotonic()
    try:
        found = run_apart(_call, check.run, seconds=seconds, ranks=check.ranks, nodes=check.nodes)
    except ProcessFailed as failure:
        cause = str(failure).replace("CheckFailed: ", "")
        return CheckResult(check.name, "failed", cause, round(time.monotonic() - began, 1), failure.details)
    if isinstance(found, Skipped):
        return CheckResult(check.name, "skipped", found.reason)
    return CheckResult(check.name, "passed", found, round(time.monotonic() - began, 1))


def _call(function: Callable[[], str | Skipped]) -> str | Skipped:
    return function()  # `run_apart` preloads this function's module, and with it every check.
