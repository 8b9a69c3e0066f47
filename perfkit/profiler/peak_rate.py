"""The most that this process's devices can compute, which MFU is a share of."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def peak_tflops_of(trainer: Trainer, devices: Sequence[torch.device], given: float | None) -> float | None:
    """`given` is for one device. Otherwise the figure is Lightning's, for the trainer's precision."""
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
