"""Measures the devices at hand and the links between them, as a `DeviceGraph`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch
import torch.distributed as dist

from perfkit._torch.distributed import loopback_group
from perfkit.formats.device_graph import GB, Device, DeviceGraph, Link
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.links import LinkSpeed, probe_link
from perfkit.measure.timing import Action, Timing, median_ms, time_calls

_UNKNOWN_BYTES = 2**50  # for a device that does not tell its memory
_LONG_ENOUGH_MS, _REPEATS = 2.0, 3
_SMALLEST_SIDE, _LARGEST_SIDE, _MOST_BYTES = 16, 4096, 32 * MIB
_EXCHANGED_BYTES = 16 * MIB
_RUNS_BEHIND_HOST = {"cpu": False} | dict.fromkeys(("cuda", "mps", "xpu", "hpu", "mtia", "xla"), True)
_ALIKE = 1.5  # Devices of one model whose rates differ by less are taken to differ by noise.


@dataclass(frozen=True)
class DeviceProbe:
    """The measured devices and links."""

    hardware: DeviceGraph
    runs_behind_host: bool  # All devices do, so that they can work at the same time.


def room_on(device: torch.device) -> float:
    """Returns the bytes that new tensors can count on."""
    return usable_bytes(str(device), min(free_bytes(str(device)), _UNKNOWN_BYTES))


def _fastest(action: Action, *devices: torch.device) -> Timing:
    action()
    return min(time_calls(action, devices) for _ in range(_REPEATS))


def _sample(*devices: torch.device) -> torch.Tensor:
    """Returns a tensor that is large enough to time, and small beside each device's memory."""
    nbytes = min(_MOST_BYTES, *(room_on(device) / 8 for device in devices))
    return torch.ones(max(1, int(nbytes) // 4), dtype=torch.float32).to(devices[0])


def _runs_behind_host(device: torch.device, action: Action) -> bool:
    """Whether it runs asynchronously. An unknown kind is timed, and every trial must agree."""
    if device.type in _RUNS_BEHIND_HOST:
        return _RUNS_BEHIND_HOST[device.type]
    trials = (time_calls(action, [device]) for _ in range(2 * _REPEATS))
    return all(trial.host_ms < trial.ms / 2 for trial in trials)


def probe_device(device: torch.device, dtype: torch.dtype) -> tuple[Device, bool]:
    """Returns its speed and free memory, and whether it runs behind the host. It draws no random numbers."""
    room, side = room_on(device), _SMALLEST_SIDE
    while True:
        matrix = torch.ones(side, side, dtype=dtype).to(device)
        product = partial(torch.matmul, matrix, matrix)
        product_ms = _fastest(product, device).ms
        if product_ms > _LONG_ENOUGH_MS or side == _LARGEST_SIDE or 16 * matrix.nbytes > room:
            break
        side *= 2
    is_behind = _runs_behind_host(device, product)
    del matrix, product
    sample = _sample(device)
    backend = torch.get_device_module(device)
    described = Device(
        model=backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type,
        type="cpu" if device.type == "cpu" else "gpu",
        name=str(device),
        peak_gflops=2 * side**3 / product_ms / 10**6,
        memory=room / GB,
        mem_bandwidth=2 * sample.nbytes / 2**30 / _fastest(sample.neg_, device).ms * 1000,
    )
    return described, is_behind


def probe_device_link(sender: torch.device, receiver: torch.device) -> LinkSpeed:
    """Times copies from one device to another."""
    sample = _sample(sender, receiver)

    def copy_ms(nbytes: int) -> float:
        return _fastest(lambda: sample[: nbytes // sample.itemsize].to(receiver), sender, receiver).ms

    return probe_link(copy_ms, sample.nbytes)


def probe_local_link(device: torch.device) -> LinkSpeed:
    """Measures a link without a running job: between two GPUs, a lone GPU and its host, or two CPU ranks."""
    if device.type == "cuda":
        peer = torch.device("cuda", 1) if torch.cuda.device_count() > 1 else torch.device("cpu")
        return probe_device_link(torch.device("cuda", 0), peer)
    with ThreadPoolExecutor(2) as threads:  # Each rank waits for the other as it is made.
        groups = list(threads.map(partial(loopback_group, dist.HashStore(), 2), range(2)))

    def exchange_ms(nbytes: int) -> float:
        buffers = torch.zeros(2, 2, 2 * nbytes, dtype=torch.uint8)  # Each rank keeps half.

        def exchange() -> None:
            pairs = zip(groups, buffers, strict=True)
            for work in [group.alltoall_base(received, sent, [], []) for group, (received, sent) in pairs]:
                work.wait()

        return median_ms(exchange, [device])

    return probe_link(exchange_ms, _EXCHANGED_BYTES)


def probe_devices(devices: Sequence[torch.device], dtype: torch.dtype) -> DeviceProbe:
    """Measures each device, and the link in each direction between each pair."""
    probed, behind = zip(*(probe_device(device, dtype) for device in devices), strict=True)
    pairs = list(permutations(range(len(devices)), 2))
    described = []
    for index, device in enumerate(probed):
        fields: dict[str, object] = {
            "neighbours": [Link(device=b, comm_channel=at) for at, (a, b) in enumerate(pairs) if a == index]
        }
        for rate in ("peak_gflops", "mem_bandwidth"):
            usual = statistics.median(getattr(other, rate) for other in probed if other.model == device.model)
            if 1 / _ALIKE < getattr(device, rate) / usual < _ALIKE:
                fields[rate] = usual
        described.append(device.model_copy(update=fields))
    channels = [probe_device_link(devices[a], devices[b]).as_channel() for a, b in pairs]
    return DeviceProbe(DeviceGraph(devices=described, comm_channels=channels), all(behind))
