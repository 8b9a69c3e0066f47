"""What perfkit logs about a trainer: its devices, their peak rate, and its parameters."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import torch
from packaging.utils import canonicalize_name

from perfkit.core.devices import hardware_name
from perfkit.trainer.packages import lightning_classes

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_TRAINER_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "max_epochs", "max_steps", "min_epochs", "min_steps"),
    *("limit_train_batches", "limit_val_batches", "overfit_batches", "val_check_interval"),
    *("check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)
_ONLOOKERS = {"ProgressBar", "ModelSummary", "Checkpoint", "SaveConfigCallback"}  # They change no result.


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
    params: dict[str, object] = {
        "model": type(module).__name__,
        "model_parameters": sum(p.numel() for p in module.parameters() if not torch.nn.parameter.is_lazy(p)),
        "precision": trainer.precision,
        "strategy": type(trainer.strategy).__name__,
        "world_size": trainer.world_size,
        "devices": ", ".join(map(str, devices)),
        "hardware": ", ".join(
            name if count == 1 else f"{count} x {name}"
            for name, count in Counter(map(hardware_name, devices)).items()
        ),
        "cpu_threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "float32_matmul_precision": _matmul_precision(),
    }
    params |= _seeds() | _versions(trainer)
    if trainer.state.fn == "fit":
        params |= _of_training(trainer)
    if any(device.type == "cuda" for device in devices):
        params["cuda_version"] = torch.version.cuda
    return params


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The user has set it for one backend.
        return str(torch.backends.cuda.matmul.fp32_precision)


def _seeds() -> dict[str, object]:
    """Returns the seed of `seed_everything`, else torch's, which it draws itself if it is given none."""
    seed = os.environ.get("PL_GLOBAL_SEED", torchs := str(torch.initial_seed()))
    params: dict[str, object] = {"seed": seed} | ({} if seed == torchs else {"torch_seed": torchs})
    return params | ({"seed_workers": True} if os.environ.get("PL_SEED_WORKERS") == "1" else {})


def _of_training(trainer: Any) -> dict[str, object]:
    callbacks = [
        type(callback).__name__
        for callback in trainer.callbacks
        if not lightning_classes(callback) & _ONLOOKERS
        and not type(callback).__module__.startswith(("perfkit.", "mlflow."))
    ]
    return {name: getattr(trainer, name) for name in _TRAINER_SETTINGS} | {
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers),
        "gradient_clip_algorithm": getattr(trainer.gradient_clip_algorithm, "value", None),
        "sync_batchnorm": trainer._accelerator_connector._layer_sync is not None,
        "use_distributed_sampler": trainer._accelerator_connector.use_distributed_sampler,
        "callbacks": ", ".join(callbacks) or None,
    }


def _versions(trainer: Trainer) -> dict[str, object]:
    """Returns the versions of Python, of the frameworks, and of the libraries that the model is built of."""
    lightning = import_module(trainer.fit_loop.__module__.partition(".")[0])
    parts = [*trainer.lightning_module.modules(), *trainer.optimizers]
    libraries = {"torch", "numpy", *(type(part).__module__.partition(".")[0] for part in parts)}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(libraries)}
    versions.pop("pytorch_lightning", None)
    versions |= {"python": platform.python_version(), "lightning": lightning.__version__}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["perfkit"] = metadata.version("perfkit")
    return {f"{name}_version": str(version) for name, version in versions.items() if version}


def installed_packages() -> str:
    """Returns a `requirements.txt` of all that is installed. It reads folders' names only, to be quick."""
    pins: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if match := re.fullmatch(r"([\w.]+)-(\d[^-]*)(-py.*)?\.(dist|egg)-info", entry):
                    pins.setdefault(canonicalize_name(match[1]), match[2])
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


def logged_scalars(trainer: Trainer) -> dict[str, float]:
    """Returns the last value of each metric on this rank. `callback_metrics` may wait for the others."""
    return {
        key: float(value)
        for key, value in trainer._logger_connector._callback_metrics.items()
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    }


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
