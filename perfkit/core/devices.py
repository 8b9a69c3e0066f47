"""The devices of this machine, known only through what torch offers for every kind of device."""

from __future__ import annotations

import contextlib
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from perfkit.errors import PerfkitError
from perfkit.formats.names import nearest_names

CPU = torch.device("cpu")


def _count(kind: str) -> int:
    try:
        backend = torch.get_device_module(kind)
    except RuntimeError:  # A name that torch reserves, with no backend behind it.
        return 0
    return backend.device_count() if backend.is_available() else 0


def accelerators() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator else None
    return [torch.device(kind, index) for index in range(_count(kind))] if kind else []


def parse_device(name: Any, purpose: str) -> torch.device:
    """Returns the device as its tensors report it. `purpose` tells an error where the name was given."""
    written = str(name).strip().lower()
    numbered = {str(index): device for index, device in enumerate(accelerators() or [CPU])}
    if written in numbered:
        return numbered[written]
    try:
        device = torch.device(written)
    except (RuntimeError, ValueError):
        device = None
    # torch keeps an index in one byte, and so reads "cuda:256" as "cuda:0".
    if device is not None and str(device) == written and (device.index or 0) < _count(device.type):
        return CPU if device.type == "cpu" else torch.device(device.type, device.index or 0)
    present = [str(device) for device in (CPU, *accelerators())]
    raise PerfkitError(
        f"{purpose}: this machine has no device {str(name)!r}. "
        f"The nearest are {nearest_names(name, present)}."
    )


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def can_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether autocast works. It tries, since a backend can claim autocast and have no kernels for it."""
    operand = torch.ones(1, 1, dtype=torch.float32).to(device)
    try:
        with torch.autocast(device.type, dtype=dtype):
            return torch.nn.functional.linear(operand, operand).dtype == dtype
    except (RuntimeError, AssertionError):
        return False


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        backend = torch.get_device_module(device)
        if device.type == "mps":  # It has one device, and takes no argument.
            backend.synchronize()
        elif hasattr(backend, "synchronize"):
            backend.synchronize(device)
