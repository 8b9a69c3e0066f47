"""What `perfkit parallelize` plans from. With a profile and a cached trace, torch is never imported."""

from __future__ import annotations

import contextlib
import hashlib
from importlib import metadata
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from perfkit.cache import cache_folder
from perfkit.errors import PerfkitError
from perfkit.formats.files import write_atomically
from perfkit.formats.graph import StepGraph
from perfkit.layer_parallel.command.request import ParallelizeRequest
from perfkit.layer_parallel.planning.hardware import Machine, Timer
from perfkit.layer_parallel.planning.layers import Network, layers_of
from perfkit.layer_parallel.planning.planner import shards_to_time

if TYPE_CHECKING:
    import torch

_DEFAULT_BATCH_SIZE = 32  # DeepPool's
_TRACED_BATCH_SIZE = 2  # The least that batch norm takes. Shapes are then scaled to the real one.


def network_of(model: str, batch_size: int | None, timed_here: bool = False) -> Network:
    """Returns the model's layers. With `timed_here`, it is traced on the device that times the shards."""
    hardware, accelerator = "", "cpu"
    if timed_here:
        from perfkit.layer_parallel.shard_timing import describe_hardware

        hardware, accelerator = describe_hardware(_device()), _device().type
    if ":" in model:  # A user's code may have changed, so it is traced every time.
        return layers_of(_trace(model, None, accelerator), batch_size)
    key = [model.lower(), hardware, *map(_version, ("perfkit", "torch", "torchvision"))]
    path = cache_folder() / f"step-graph-v1-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    try:
        step = StepGraph.load(path)
    except PerfkitError:
        step = _trace(model, _TRACED_BATCH_SIZE, accelerator).model_copy(update={"moments": []})
        with contextlib.suppress(PerfkitError):  # The cache of times warns of a folder that takes no files.
            write_atomically(path, step.model_dump_json().encode())
    return layers_of(step, batch_size or _DEFAULT_BATCH_SIZE)


def machine_and_timer(request: ParallelizeRequest, network: Network) -> tuple[Machine, Timer]:
    """Returns the links' speed and the kernels' times, measuring what the request does not give."""
    bandwidth, latency_ms = request.bandwidth, request.latency_ms
    if bandwidth is None or latency_ms is None:
        from perfkit.measure.device_probe import probe_local_link

        measured = probe_local_link(_device())
        bandwidth = bandwidth or measured.bytes_per_ms
        latency_ms = measured.latency_ms if latency_ms is None else latency_ms
    timer = request.profile or _timer(network, request.devices)
    return Machine(request.devices, bandwidth, latency_ms), timer


def _timer(network: Network, devices: int) -> Timer:
    from perfkit.layer_parallel.shard_timing import ShardTimer

    timer, console = ShardTimer(_device()), Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # The bar is drawn between measurements, since a thread that drew it would disturb them.
    options: dict[str, Any] = {"auto_refresh": False, "transient": True, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as bar:
        task = bar.add_task("Timing shards", total=None)
        timer.times(
            shards_to_time(network, devices),
            lambda done, total: bar.update(task, completed=done, total=total, refresh=True),
        )
    return timer


def _trace(model: str, batch_size: int | None, accelerator: str) -> StepGraph:
    from perfkit.recompute.model_tracing import trace_model

    return trace_model(model, batch_size, accelerator)


def _device() -> torch.device:
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
