"""Devices `sim:0` to `sim:3`, which compute real values on the CPU and are as strict as GPUs.

They refuse mixed operands, count their memory, run out of it, have autocast, and note each copy.
They say nothing of streams or time. Registration is global and final, so only a process of its
own may call `install`.
"""

import ctypes
import threading
import weakref
from collections import Counter

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
COUNT = 4
CPU = torch.device("cpu")
_COPIES = {aten.copy_.default, aten._to_copy.default}
_TAKES_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
)
_libraries = []


class Memory:
    """The bytes of live storages on each device."""

    def __init__(self):
        self.used, self.peak = Counter(), Counter()
        self._live = set()
        self._lock = threading.RLock()
        self.reset()

    def reset(self, capacity=2**34):
        self.capacity = dict.fromkeys(range(COUNT), capacity)
        self.peak = self.used.copy()

    def charge(self, storage, index):
        with self._lock:
            if id(storage) in self._live:
                return
            if self.used[index] + storage.nbytes() > self.capacity[index]:
                raise torch.OutOfMemoryError(f"sim:{index} is out of memory")
            self._live.add(id(storage))
            self.used[index] += storage.nbytes()
            self.peak[index] = max(self.peak[index], self.used[index])
            weakref.finalize(storage, self._free, id(storage), index, storage.nbytes())

    def _free(self, key, index, nbytes):
        with self._lock:
            self._live.discard(key)
            self.used[index] -= nbytes


memory = Memory()
copies = []  # source, target, bytes


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        memory.charge(values.untyped_storage(), device.index)
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.values_on_host = values
        return tensor

    def __repr__(self):
        return f"SimTensor({self.values_on_host}, device={self.device})"

    def __tensor_flatten__(self):
        return ["values_on_host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, size, stride):
        return SimTensor(inner["values_on_host"], device)

    def tolist(self):
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if any(
            kind.__module__.startswith("perfkit.") for kind in types
        ):  # A real device would come after it.
            return NotImplemented
        return _run(op, args, kwargs or {})


def _mapped(change, data):
    """With each tensor changed. An op's arguments nest so simply that pytrees would only cost time."""
    if isinstance(data, torch.Tensor):
        return change(data)
    if type(data) in (list, tuple):
        return type(data)([_mapped(change, item) for item in data])
    if type(data) is dict:
        return {name: _mapped(change, item) for name, item in data.items()}
    return data


def _unwrap(data):
    return _mapped(lambda tensor: tensor.values_on_host if isinstance(tensor, SimTensor) else tensor, data)


def _wrap(values, device):
    return SimTensor(values, device) if device.type == "sim" else values


def _tensors(data):
    found = []
    _mapped(found.append, data)
    return found


def _common_device(op, tensors):
    # As on CUDA, a number held in a CPU tensor goes with anything, except into a concatenation.
    numbers_mix = op.overloadpacket not in (aten.cat, aten.stack)
    devices = {tensor.device for tensor in tensors if tensor.device != CPU or tensor.dim() or not numbers_mix}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    return devices.pop() if devices else CPU


def _run(op, args, kwargs):
    if op.name().startswith("aten::_foreach"):
        return _run_each(op, args, kwargs)
    if op is aten._pack_padded_sequence.default:  # Its lengths go in and come out on the host.
        assert args[1].device == CPU, "'lengths' argument should be a 1D CPU int64 tensor"
        packed, sizes = op(*_unwrap(args))
        return _wrap(packed, args[0].device), sizes
    tensors = _tensors((args, kwargs))
    if op in _COPIES:
        device = args[0].device
    elif op.overloadpacket in _TAKES_HOST_INDICES and args[0].device != CPU:
        device = _common_device(op, [tensor for tensor in tensors if tensor.device != CPU])
    else:
        device = _common_device(op, tensors)
    if kwargs.get("device") is not None:
        device = torch.device(kwargs["device"])
        if device.type == "sim":
            device, kwargs = torch.device("sim", device.index or 0), {**kwargs, "device": CPU}
    if op in _COPIES and tensors[-1].device != device:
        copies.append((str(tensors[-1].device), str(device), tensors[-1].nbytes))
    with torch._C._DisableAutocast():
        result = op(*_unwrap(args), **_unwrap(kwargs))
    given = {id(_unwrap(tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}

    def output(values):
        tensor = given.get(id(values))
        if tensor is None:
            return _wrap(values, device)
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
            tensor.data = SimTensor(values, tensor.device)
        return tensor

    return _mapped(output, result)


def _run_each(op, args, kwargs):
    """A list op, whose elements may each be on their own device."""
    columns = [
        [arg[at] if isinstance(arg, list | tuple) else arg for arg in args] for at in range(len(args[0]))
    ]
    devices = [_common_device(op, _tensors(column)) for column in columns]
    results = op(*_unwrap(args), **_unwrap(kwargs))
    return results and [_wrap(values, device) for values, device in zip(results, devices, strict=True)]


class _Backend:
    """`torch.sim`."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = manual_seed_all = staticmethod(lambda *_: 0)

    def device_count(self):
        return COUNT

    def synchronize(self, device=None):
        pass

    def mem_get_info(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        return memory.capacity[index] - memory.used[index], memory.capacity[index]

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def _copy_from(source, target, non_blocking=False):
    _unwrap(target).copy_(_unwrap(source))
    return target


def _in_low_precision(op):
    def kernel(*args):
        dtype = torch.get_autocast_dtype("sim")
        with torch._C._DisableAutocast():
            return op(*_mapped(lambda tensor: tensor.to(dtype), args))

    return kernel


def install(guard_library=None):
    """Without the compiled guard.cpp, backward has to stay on one thread."""
    if set_up := getattr(backend_registration, "_setup_privateuseone_for_python_backend", None):
        set_up("sim", backend_module=_Backend())
    else:  # torch 2.9, which needs guard.cpp
        torch.utils.rename_privateuse1_backend("sim")
        torch.utils.generate_methods_for_privateuse1_backend()
        torch._register_device_module("sim", _Backend())
    if guard_library:
        ctypes.CDLL(guard_library)
    else:
        torch.autograd.set_multithreading_enabled(False)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op in _FACTORIES:
        kernels.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl(aten.linear.default, _in_low_precision(aten.linear.default), "AutocastPrivateUse1")
    _libraries.extend([kernels, fallbacks])
