"""Holds the benchmark cases of one rank. A `WorkerPool` calls the same method on every rank's runner."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch

from perfkit._torch import compiler
from perfkit.bench.case_runner import CaseRunner, WarmUpResult, seed_all
from perfkit.bench.workload import Workload
from perfkit.core.oom import is_out_of_memory
from perfkit.core.storages import PLAIN_TYPES
from perfkit.errors import PerfkitError
from perfkit.formats.bench_config import Settings
from perfkit.formats.bench_results import Status

Maker = Callable[[int, torch.device | None], Workload]  # takes the rank, and a worker's device
_REASON_LENGTH = 500


class CaseFailure(PerfkitError):
    """A case could not be measured.

    `ended_pool` means that the workers ended too, so the other cases must be added again.
    """

    def __init__(self, reason: str, status: Status = "failed", ended_pool: bool = False) -> None:
        super().__init__(reason)
        self.status, self.ended_pool = status, ended_pool

    @classmethod
    def of(cls, error: BaseException) -> CaseFailure:
        text = " ".join(str(error).split())
        reason = text if isinstance(error, PerfkitError) else f"{type(error).__name__}: {text}"
        reason = reason[:_REASON_LENGTH].removesuffix(": ").encode(errors="replace").decode()
        if isinstance(error, CaseFailure):
            return cls(reason, error.status)
        return cls(reason, "out of memory" if is_out_of_memory(error) else "failed")


class RankRunner:
    """Builds, runs and drops the cases on one rank, by name."""

    def __init__(self, rank: int = 0, own_device: torch.device | None = None) -> None:
        """`own_device` is given only in a worker process, where caches may be reset without harm."""
        self._rank, self._own_device = rank, own_device
        self._cases: dict[str, CaseRunner] = {}
        self._with_autograd = True

    def answer(self, method: str, *arguments: Any) -> Any:
        with torch.inference_mode(False), torch.set_grad_enabled(self._with_autograd or method == "add"):
            return getattr(self, method)(*arguments)

    def add(self, name: str, make: Maker, settings: Settings) -> None:
        self._with_autograd = not settings.forward_only
        seed_all(settings.seed, [])
        workload = make(self._rank, self._own_device)
        for first in list(self._cases.values())[:1]:
            _share_memory(workload, first.workload)
        self._cases[name] = CaseRunner(workload, settings)

    def warm_up(self, name: str) -> WarmUpResult:
        return self._cases[name].warm_up()

    def run(self, name: str, number: int, repeats: int, settle: bool) -> tuple[float, float, float]:
        return self._cases[name].run(number, repeats, settle)

    def memory(self, name: str) -> tuple[int, int] | None:
        return self._cases[name].memory()

    def drop(self, name: str) -> None:
        self._cases.pop(name, None)
        self._free_memory()

    def clear(self) -> None:
        had_ddp = bool(self._cases) and torch.distributed.is_initialized()
        self._cases.clear()
        if self._own_device and compiler.is_loaded():
            torch.compiler.reset()  # Past a limit on recompiles, torch would silently run eagerly.
        if had_ddp or self._own_device:  # DDP's hooks stay on the weights until it is collected.
            self._free_memory()

    def _free_memory(self) -> None:
        gc.collect()
        if self._own_device and self._own_device.type == "cuda":
            torch.cuda.empty_cache()


def _share_memory(workload: Workload, first: Workload) -> None:
    """Makes equal weights and inputs share storage, because a tensor's address affects its speed."""
    pairs = (
        *zip(workload.module.parameters(), first.module.parameters(), strict=False),
        *zip(workload.input_tensors(), first.input_tensors(), strict=False),
    )
    for ours, theirs in pairs:
        if _layout(ours) and _layout(ours) == _layout(theirs) and torch.equal(ours, theirs):
            ours.data = theirs.data


def _layout(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes()
