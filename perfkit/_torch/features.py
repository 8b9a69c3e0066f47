"""Refuses a feature that the installed torch cannot run."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from perfkit._torch import release
from perfkit.cache import cache_folder
from perfkit.errors import PerfkitError

NEWEST_TESTED = (2, 14)
COMPILED_CHECKPOINTING = "ActivationCheckpointing with torch.compile"
_TIMEOUT_S = 600


class Needs(NamedTuple):
    """What a feature needs from torch: the oldest version, and the contract checks that must pass."""

    oldest: tuple[int, int]
    contracts: tuple[str, ...]  # modules of `contracts/`


_MEASURING = ("tensors", "modules", "autograd", "profiler", "compiler", "optimizers")
_TRACING = (*_MEASURING, "dispatch", "extensions", "copy_on_write")
FEATURES = {
    "benchmark": Needs((2, 9), ("tensors", "profiler", "compiler")),
    "StepProfiler": Needs((2, 9), (*_MEASURING, "distributed")),
    "ActivationCheckpointing": Needs((2, 9), _TRACING),
    "MemoryBudget": Needs((2, 9), (*_TRACING, "distributed", "transforms")),
    # Under a dispatch mode, 2.9 compiles at every call, and past its limit silently runs eagerly.
    COMPILED_CHECKPOINTING: Needs((2, 10), ()),
    "PlacementStrategy": Needs((2, 9), _TRACING),
    "PlacementTuner": Needs((2, 9), _TRACING),
    # Before 2.11, a function mode does not see `torch.autograd.backward`.
    "LayerParallelStrategy": Needs((2, 11), (*_TRACING, "distributed", "transforms")),
    "PipelineStrategy": Needs((2, 11), (*_TRACING, "distributed", "pipelining", "transforms")),
}
_passed: set[str] = set()


def why_too_old(feature: str) -> str | None:
    oldest = FEATURES[feature].oldest
    if oldest <= release.RELEASE:
        return None
    return f"{feature} needs torch {_dotted(oldest)} or later, but {torch.__version__} is installed."


def require(feature: str) -> None:
    """Raises unless the feature works on this torch. On an untested newer torch, it runs the checks first."""
    if reason := why_too_old(feature):
        raise PerfkitError(f"{reason} Upgrade torch, or train without this feature.")
    if release.RELEASE <= NEWEST_TESTED:
        return
    due = [name for name in FEATURES[feature].contracts if name not in _passed]
    if not due:
        return
    receipts = cache_folder() / "contracts" / _fingerprint()
    if unchecked := [name for name in due if not os.path.exists(receipts / name)]:
        if failure := _run_contracts(unchecked):
            raise PerfkitError(
                f"{feature} cannot run on torch {torch.__version__}, whose internals have changed: "
                f"{failure}. Upgrade perfkit, or install torch {_dotted(NEWEST_TESTED)}."
            )
        with suppress(OSError):  # Without a cache, each process checks again.
            receipts.mkdir(parents=True, exist_ok=True)
            for name in unchecked:
                (receipts / name).touch()
    _passed.update(due)


def _run_contracts(names: list[str]) -> str | None:
    """Runs the contract checks, and returns a description of the failure, or None.

    They run in another process, because they start a profiler and a process group.
    """
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONOPTIMIZE": ""}
    command = [sys.executable, "-P", "-m", "perfkit._torch.contracts", *names]
    try:
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its checks could not be run ({error})"
    if not done.returncode:
        return None
    # Each check prints its name as it begins, so the last line also tells of a crash.
    lines = (done.stdout or done.stderr).decode(errors="replace").splitlines() or ["no output"]
    return f"a check failed ({lines[-1]})"


def _fingerprint() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {sys.version}".encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
