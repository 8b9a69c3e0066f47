"""What perfkit logs about a trainer: its devices, their peak rate, and its parameters."""

from __future__ import annotations

import contextlib
import itertools
import platform
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def devices_in_use(trainer: Trainer) -> list[torch.device]:
    """Returns this process's devices, the root device first."""
    module = trainer.lightning_module
    holding = {tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())}
    root = torch.device("cpu") if trainer.strategy.root_device.type == "cpu" else trainer.strategy.root_device
    return [root, *sorted((device for device in holding - {root} if device.type != "meta"), key=str)]


def describe_run(trainer: Trainer) -> dict[str, object]:
    """Returns the parameters that say whether two runs can be compared."""
    module = trainer.lightning_module
    devices = devices_in_use(trainer)
    lightning = import_module(trainer.fit_loop.__module__.partition(".")[0])
    params: dict[str, object] = {
        "model": type(module).__name__,
        "model_parameters": sum(p.numel() for p in module.parameters() if not torch.nn.parameter.is_lazy(p)),
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "precision": trainer.precision,
        "strategy": type(trainer.strategy).__name__,
        "world_size": trainer.world_size,
        "devices": ", ".join(map(str, devices)),
        "hardware": ", ".join(
            name if count == 1 else f"{count} x {name}"
            for name, count in Counter(map(hardware_name, devices)).items()
        ),
        "cpu_threads": torch.get_num_threads(),
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
        "lightning_version": lightning.__version__,
    }
    with contextlib.suppress(metadata.PackageNotFoundError):
        params["perfkit_version"] = metadata.version("perfkit")
    if any(device.type == "cuda" for device in devices):
        params["cuda_version"] = torch.version.cuda
    return params


def logged_scalars(trainer: Trainer) -> dict[str, float]:
    """Returns the last value of each metric on this rank. `callback_metrics` may wait for the others."""
    return {
        key: float(value)
        for key, value in trainer._logger_connector._callback_metrics.items()
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    }


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def peak_tflops_of(trainer: Trainer, devices: Sequence[torch.device], given: float | None) -> float | None:
    """Returns the devices' total peak TFLOP/s: from `given`, which is for one, or from Lightning's table."""
    computing = [device for device in devices if device.type != "cpu"] or list(devices)
    if given is not None:
        return given * len(computing)
    package = trainer.fit_loop.__module__.removesuffix(".loops.fit_loop")
    with warnings.catch_warnings(action="ignore"):  # It warns of each device that it does not know.
        try:
            catalogue = import_module(f"{package}.callbacks.throughput_monitor")
            dtype = catalogue._plugin_to_compute_dtype(trainer.precision_plugin)
            rates = [catalogue.get_available_flops(device, dtype) for device in computing]
        except (ImportError, NotImplementedError, LookupError):
            return None
    return sum(rates) / 1e12 if all(rates) else None
