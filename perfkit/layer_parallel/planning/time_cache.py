"""Kernels' times on disk: a file for each hardware and torch version, which many processes may add to."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping

from filelock import FileLock

from perfkit.cache import cache_folder
from perfkit.core.warn import WarnOnce
from perfkit.errors import PerfkitError
from perfkit.formats.files import write_atomically
from perfkit.formats.kernel import Kernel, KernelTime, KernelTimes

_LOCK_WAIT_S = 30


class TimeCache:
    """Reads and extends the cache of kernel times. A damaged or read-only cache only gives a warning."""

    def __init__(self, hardware: str, torch_version: str) -> None:
        self.hardware, self.torch_version = hardware, torch_version
        digest = hashlib.sha256(f"{hardware}\n{torch_version}".encode()).hexdigest()[:16]
        # The version is in the name, so that two releases of perfkit can share the folder.
        self.path = cache_folder() / f"kernel-times-v1-{digest}.json"
        self._known: dict[Kernel, float] = {}
        self._warn = WarnOnce()

    def read(self) -> dict[Kernel, float]:
        """What is on disk, and what this object was given. The file is replaced whole, so needs no lock."""
        if os.path.exists(self.path):
            try:
                self._known |= {entry.kernel: entry.ms for entry in KernelTimes.load(self.path).times}
            except PerfkitError as error:
                self._warn(f"The cache of layer times is damaged, and is being made again. {error}")
        return dict(self._known)

    def add(self, times: Mapping[Kernel, float]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_WAIT_S):
                entries = [KernelTime(kernel=k, ms=ms) for k, ms in {**self.read(), **times}.items()]
                stored = KernelTimes(hardware=self.hardware, torch_version=self.torch_version, times=entries)
                write_atomically(self.path, stored.model_dump_json().encode())
        except (OSError, PerfkitError):
            self._warn(
                f"Layer times cannot be kept in {self.path.parent}, so the next run measures them again. "
                "Set PERFKIT_CACHE to a folder that can be written."
            )
        self._known |= times
