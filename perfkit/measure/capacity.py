"""How much memory is available, and how much of it training takes before any activation."""

from __future__ import annotations

import copy
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from perfkit._torch.optimizers import step_below_hooks
from perfkit.core.interrupts import uninterrupted
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.sizes import MIB
from perfkit.measure.heap import free_heap_bytes, tensors_mapped_apart
from perfkit.measure.memory import MemoryMeter, bytes_by_device, trainable_bytes

# The share of free memory that tensors can really use, after the allocator's fragmentation.
_USABLE = {"cuda": 0.92, "mps": 0.8, "cpu": 0.8}
_RESERVE_BYTES = 64 * MIB
_CGROUP = Path("/sys/fs/cgroup")
_PROBE_COUNT, _PROBE_SIDE = 8, 32
_ADAMS_STATE, _ADAMS_TEMPORARIES = 2.0, 3.0
_SPARSE_TEMPORARIES = 9  # of SparseAdam, as multiples of a gradient
_probed: dict[tuple[Any, ...], tuple[float, float]] = {}


def free_bytes(device: str, processes: int = 1) -> float:
    """Returns how much this process could still allocate. `processes` share the host's memory."""
    if device.startswith("cuda"):
        unreserved, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        return min(unreserved + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(
            device
        )
    if device.startswith("mps"):
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device != "cpu":
        backend: Any = getattr(torch, torch.device(device).type, None)
        return backend.mem_get_info(torch.device(device))[0] if hasattr(backend, "mem_get_info") else math.inf
    return min(psutil.virtual_memory().available / processes, _cgroup_room() / processes, _rlimit_room())


def usable_bytes(device: str, free: float) -> float:
    """Returns how much of the free memory tensors can use, allowing for other data and fragmentation."""
    return max(0.0, free - min(_RESERVE_BYTES, free / 3)) * _USABLE.get(device.partition(":")[0], 1.0)


def _rlimit_room() -> float:
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    used = process.memory_info()
    limits = (
        (process.rlimit(psutil.RLIMIT_DATA)[0], used.data),
        (process.rlimit(psutil.RLIMIT_AS)[0], used.vms),
    )
    rooms = [limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY]
    return min(rooms) + free_heap_bytes() if rooms else math.inf


def unfragmented_heap() -> AbstractContextManager[None]:
    """Under a `ulimit` that binds, has glibc map each tensor on its own.

    Holes in its heap count against that limit, and can double what a step seems to need.
    """
    room = _rlimit_room()
    return nullcontext() if room >= psutil.virtual_memory().available else tensors_mapped_apart(room)


def _cgroup_room() -> float:
    """Returns the free memory under the cgroup's limit, at which a container or SLURM job is killed."""
    try:
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        rooms = [math.inf]
        for group in (_CGROUP / own, *(_CGROUP / own).parents):
            if (group / "memory.max").exists() and (
                limit := (group / "memory.max").read_text().strip()
            ) != "max":
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                rooms.append(int(limit) - int(stat["anon"]) - int(stat["shmem"]))  # The rest is cache.
        return min(rooms)
    except (OSError, KeyError, ValueError):
        return math.inf


@dataclass(frozen=True)
class StaticMemory:
    """The bytes of weights, gradients and optimizer state on each device, allocated yet or not."""

    weights: Counter[str]
    gradients: Counter[str]  # with DDP's buckets
    optimizer_state: Counter[str]
    optimizer_workspace: Counter[str]  # only during its step, when the activations are gone
    present: Counter[str]  # how much of all this is allocated now
    state_share: float  # optimizer state for each trainable byte
    others: Counter[str] = field(default_factory=Counter)  # such as a callback's averaged copy of the weights
    # A backend that is written in Python keeps its data on another device, under which it is counted.
    hosted: dict[str, str] = field(default_factory=dict)

    def total(self) -> Counter[str]:
        return self.weights + self.gradients + self.optimizer_state + self.others


def static_memory(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    has_buckets: bool,
    sparse: Mapping[int, int] | None = None,
) -> StaticMemory:
    """`sparse` has the bytes of the sparse gradients, by their weights' ids."""
    parameters = list(model.parameters())
    weights = bytes_by_device(distinct_storages([*parameters, *model.buffers()]))
    trainable = trainable_bytes(model, sparse)
    buckets = trainable if has_buckets else Counter()
    present = (
        weights
        + buckets
        + bytes_by_device(distinct_storages(p.grad for p in parameters if p.grad is not None))
    )
    state: Counter[str] = Counter()
    workspace: Counter[str] = Counter()
    for optimizer in optimizers:
        held = bytes_by_device(distinct_storages(tensors_in(optimizer.state)))
        present += held
        expected, temporary = _optimizer_needs(optimizer, sparse or {})
        state += held | expected
        workspace |= temporary
    share = state.total() / max((trainable_bytes(model) if sparse else trainable).total(), 1)
    devices = {str(parameter.device) for parameter in parameters}
    hosted = dict.fromkeys(weights.keys() - devices, *devices) if len(devices) == len(weights) == 1 else {}
    return StaticMemory(weights, trainable + buckets, state, workspace, present, share, hosted=hosted)


def update_workspace_share(optimizers: Sequence[Optimizer], device: torch.device) -> float:
    """Returns the optimizer step's temporary bytes per trainable byte, or 0 if it goes weight by weight."""
    temporaries = [
        _probe(optimizer, group, device, group["params"][0].dtype)[1]
        for optimizer in optimizers
        for group in optimizer.param_groups
        if group["params"]
    ]
    return max((count / _PROBE_COUNT for count in temporaries if count >= _PROBE_COUNT), default=0.0)


def has_temporaries(optimizer: Optimizer) -> bool:
    """Whether its step allocates anything as large as a weight, as plain SGD and fused steps do not."""
    groups = (group for group in optimizer.param_groups if group["params"] and not group.get("fused"))
    return any(_probe(optimizer, g, g["params"][0].device, g["params"][0].dtype)[1] > 0.5 for g in groups)


def _optimizer_needs(optimizer: Optimizer, sparse: Mapping[int, int]) -> tuple[Counter[str], Counter[str]]:
    state: Counter[str] = Counter()
    workspace: Counter[str] = Counter()
    for group in optimizer.param_groups:
        trained = [p for p in group["params"] if p.requires_grad]
        storages = distinct_storages(trained)
        if not storages:
            continue
        probe = partial(_probe, optimizer, group, storages[0].device, trained[0].dtype)
        state_share, temporaries = probe()
        # A `foreach` step has temporaries for all weights at once. A loop has them for one at a time,
        # and may still hold some of the weight before.
        own = None if temporaries >= _PROBE_COUNT else min(temporaries, probe(count=1)[1])
        dense = distinct_storages(weight for weight in trained if id(weight) not in sparse)
        for device, total in bytes_by_device(storages).items():
            sizes = sorted([0, 0, *(s.nbytes() for s in dense if str(s.device) == device)])
            if own is None:
                needed = temporaries / _PROBE_COUNT * sum(sizes)
            else:
                needed = own * sizes[-1] + (temporaries - own) * sizes[-2]
            rows = sorted(sparse.get(id(weight), 0) for weight in trained if str(weight.device) == device)
            needed += _SPARSE_TEMPORARIES * sum(rows[-2:])
            state[device] += round(state_share * total)
            workspace[device] = max(workspace[device], round(needed))
    return state, workspace


def _probe(
    optimizer: Optimizer, group: dict, device: torch.device, dtype: torch.dtype, count: int = _PROBE_COUNT
) -> tuple[float, float]:
    """Measures a copy of the optimizer on small weights. One that cannot be measured is assumed to be Adam.

    Returns its state per byte of weight, and its temporary memory as a multiple of one weight.
    """
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):  # Its step might communicate, or count its calls.
        return (0.0 if optimizer.state else _ADAMS_STATE), _ADAMS_TEMPORARIES
    settings = {name: item for name, item in group.items() if name not in ("params", "param_names")}
    case = kind, device, dtype, count, repr(settings | {"lr": None})
    if case in _probed:
        return _probed[case]
    weights = nn.ParameterList(
        torch.ones(_PROBE_SIDE, _PROBE_SIDE, device=device, dtype=dtype) for _ in range(count)
    )
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    stand_in = copy.copy(optimizer)
    stand_in.param_groups, stand_in.state = (
        [{**copy.deepcopy(settings), "params": list(weights)}],
        defaultdict(dict),
    )
    step = step_below_hooks(optimizer)
    meter = MemoryMeter(weights, [stand_in])
    with uninterrupted():
        try:
            step(stand_in)
            meter.start()
            step(stand_in)
        except Exception:  # It needs a closure, sparse gradients, or state from its constructor.
            return _ADAMS_STATE, _ADAMS_TEMPORARIES
        finally:
            trace = meter.stop_for_trace()
    state = sum(storage.nbytes() for storage in distinct_storages(tensors_in(stand_in.state)))
    temporary = trace.reading().activation_bytes.get(str(device), 0)
    temporaries = temporary / weights[0].nbytes if trace.is_complete else _ADAMS_TEMPORARIES
    found = state / (count * weights[0].nbytes), temporaries
    return _probed.setdefault(case, found) if trace.is_complete else found
