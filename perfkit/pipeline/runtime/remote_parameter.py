"""What a parameter becomes on a rank that does not hold it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import BOOKKEEPING, HOOK_TABLES, no_torch_function
from perfkit.core.source_lines import refuse_call
from perfkit.core.trees import tensors_among
from perfkit.errors import PerfkitError
from perfkit.microbatch.events import KIND_QUERIES, SHAPE_QUERIES, name_of

READS_NO_VALUES = frozenset(
    {"requires_grad", "requires_grad=", "requires_grad_", "grad", "grad=", "grad_fn", "is_leaf"}
    | {"nbytes", "itemsize", "untyped_storage", "is_contiguous", "stride", "names"}
    | {"register_hook", "register_post_accumulate_grad_hook", "is_inference", "is_neg", "is_conj"}
    | {"storage_offset", "retains_grad", "output_nr", "is_mkldnn", "is_xla", "is_mps", "is_xpu"}
    | {*BOOKKEEPING, *(f"{table}=" for table in HOOK_TABLES)}
)


class WeightStore(Protocol):
    """What a remote parameter needs of `StageWeights`."""

    is_open: bool
    by_id: dict[int, Any]
    is_lending: bool
    is_in_step: bool
    shows_shapes: bool
    joint_run: Any
    fetch: Callable[[Iterable[str]], dict[str, Tensor]] | None

    def lent(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]: ...
    def adopt(self, parameter: nn.Parameter, name: str) -> None: ...


@dataclass(frozen=True)
class RemoteInfo:
    """What a rank knows of a parameter that it does not hold."""

    name: str
    shape: torch.Size
    store: WeightStore | None


class RemoteParameter(nn.Parameter):
    """An empty tensor. Between steps, elementwise work on it does nothing, as its holder does that work.

    Whatever would need its values is refused by name, unless the weights are being lent.
    """

    remote_info: RemoteInfo

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in KIND_QUERIES or name in READS_NO_VALUES:
            with no_torch_function():
                return func(*args, **kwargs)
        remote = [tensor for tensor in tensors_among((args, kwargs)) if isinstance(tensor, RemoteParameter)]
        info = remote[0].remote_info
        store = info.store
        if name in SHAPE_QUERIES:
            with no_torch_function():
                shown = torch.empty(info.shape, device="meta") if store and store.shows_shapes else args[0]
                return func(shown, *args[1:], **kwargs)
        if store is not None and store.is_lending:
            with store.lent(remote):
                if not any(isinstance(tensor, RemoteParameter) for tensor in remote):
                    return func(*args, **kwargs)
        if store is not None and store.is_in_step:
            raise refuse_call(
                f"training_step reads {info.name} in a stage that does not hold it, which it did not do "
                "on the first batch. Use each module in every step, or give a split= that puts this one in "
                "the stage that needs it."
            )
        return _between_steps(info, name, func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        store = self.remote_info.store
        if store is not None and store.joint_run and id(self) in store.by_id:  # as on its holder
            data = self.data.clone(memory_format=torch.preserve_format)
            return memo.setdefault(id(self), nn.Parameter(data, self.requires_grad))
        if store is not None and store.fetch and not store.is_lending and id(self) in store.by_id:
            (data,) = store.fetch([self.remote_info.name]).values()
            return memo.setdefault(id(self), nn.Parameter(data.to(self.device), self.requires_grad))
        if store is None or not store.is_lending:
            return memo.setdefault(id(self), _placeholder(self.remote_info, self.dtype, self.requires_grad))
        name = self.remote_info.name
        with store.lent([self]):
            twin = self.__deepcopy__(memo)
        store.adopt(twin, name)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _held_elsewhere(self.remote_info, "saving")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return (
            f"Parameter {self.remote_info.name} of shape {list(self.remote_info.shape)}, held by another rank"
        )


def is_remote(tensor: Tensor) -> bool:
    return isinstance(tensor, RemoteParameter)


def _placeholder(info: RemoteInfo, dtype: torch.dtype, requires_grad: bool) -> RemoteParameter:
    return _as_remote(torch.empty(0, dtype=dtype, requires_grad=requires_grad), info)


def _as_remote(tensor: Any, info: RemoteInfo) -> RemoteParameter:
    tensor.__class__, tensor.remote_info = RemoteParameter, info
    return tensor


def _between_steps(info: RemoteInfo, name: str, func: Any, args: Any, kwargs: Any) -> Any:
    target = args[0] if args else None
    if name == "data_ptr":
        return 0
    if name in ("copy_", "__setitem__", "data="):
        if isinstance(target, RemoteParameter):
            return target if name == "copy_" else None
        raise _held_elsewhere(info, name)
    with no_torch_function(), torch.no_grad():
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise _held_elsewhere(info, name) from error
        if result is None or (name.startswith("_foreach_") and name.endswith("_")):
            return result
        if not isinstance(result, Tensor) or result.numel():
            raise _held_elsewhere(info, name)
        return result if isinstance(result, RemoteParameter) else _as_remote(result, info)


def _held_elsewhere(info: RemoteInfo, use: str) -> PerfkitError:
    if info.store is None or not info.store.is_open:
        return PerfkitError(
            f"{info.name} is not in this process: it was held by another rank of a pipeline. "
            "Load the weights from a checkpoint into a new model."
        )
    return refuse_call(
        f"{info.name} is held by another rank of the pipeline, and code outside a step needs its values "
        f"({use}). Take them from self.state_dict(), or read them in training_step, validation_step, "
        "test_step or predict_step, or after fit."
    )
