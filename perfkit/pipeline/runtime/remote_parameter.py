"""What a parameter becomes on a rank that does not hold it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import BOOKKEEPING, HOOK_TABLES, no_torch_function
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


class Keeper(Protocol):
    """What an absent parameter needs of `StageWeights`."""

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
class Absence:
    """What a rank knows of a parameter that it does not hold."""

    name: str
    shape: torch.Size
    keeper: Keeper | None


class RemoteParameter(nn.Parameter):
    """An empty tensor. Between steps, elementwise work on it does nothing, as its holder does that work.

    Whatever would need its values is refused by name, unless the weights are being lent.
    """

    absence: Absence

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in KIND_QUERIES or name in READS_NO_VALUES:
            with no_torch_function():
                return func(*args, **kwargs)
        absent = [tensor for tensor in tensors_among((args, kwargs)) if isinstance(tensor, RemoteParameter)]
        absence = absent[0].absence
        keeper = absence.keeper
        if name in SHAPE_QUERIES:
            with no_torch_function():
                shown = (
                    torch.empty(absence.shape, device="meta") if keeper and keeper.shows_shapes else args[0]
                )
                return func(shown, *args[1:], **kwargs)
        if keeper is not None and keeper.is_lending:
            with keeper.lent(absent):
                if not any(isinstance(tensor, RemoteParameter) for tensor in absent):
                    return func(*args, **kwargs)
        if keeper is not None and keeper.is_in_step:
            raise PerfkitError(
                f"training_step reads {absence.name} in a stage that does not hold it, which it did not do "
                "on the first batch. Use each module in every step, or give a split= that puts this one in "
                "the stage that needs it."
            )
        return _between_steps(absence, name, func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        keeper = self.absence.keeper
        if keeper is not None and keeper.joint_run and id(self) in keeper.by_id:  # as on its holder
            data = self.data.clone(memory_format=torch.preserve_format)
            return memo.setdefault(id(self), nn.Parameter(data, self.requires_grad))
        if keeper is not None and keeper.fetch and not keeper.is_lending and id(self) in keeper.by_id:
            (data,) = keeper.fetch([self.absence.name]).values()
            return memo.setdefault(id(self), nn.Parameter(data.to(self.device), self.requires_grad))
        if keeper is None or not keeper.is_lending:
            return memo.setdefault(id(self), _placeholder(self.absence, self.dtype, self.requires_grad))
        name = self.absence.name
        with keeper.lent([self]):
            twin = self.__deepcopy__(memo)
        keeper.adopt(twin, name)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _held_elsewhere(self.absence, "saving")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Parameter {self.absence.name} of shape {list(self.absence.shape)}, held by another rank"


def is_remote(tensor: Tensor) -> bool:
    return isinstance(tensor, RemoteParameter)


def _placeholder(absence: Absence, dtype: torch.dtype, requires_grad: bool) -> RemoteParameter:
    return _as_absent(torch.empty(0, dtype=dtype, requires_grad=requires_grad), absence)


def _as_absent(tensor: Any, absence: Absence) -> RemoteParameter:
    tensor.__class__, tensor.absence = RemoteParameter, absence
    return tensor


def _between_steps(absence: Absence, name: str, func: Any, args: Any, kwargs: Any) -> Any:
    target = args[0] if args else None
    if name == "data_ptr":
        return 0
    if name in ("copy_", "__setitem__", "data="):
        if isinstance(target, RemoteParameter):
            return target if name == "copy_" else None
        raise _held_elsewhere(absence, name)
    with no_torch_function(), torch.no_grad():
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise _held_elsewhere(absence, name) from error
        if result is None or (name.startswith("_foreach_") and name.endswith("_")):
            return result
        if not isinstance(result, Tensor) or result.numel():
            raise _held_elsewhere(absence, name)
        return result if isinstance(result, RemoteParameter) else _as_absent(result, absence)


def _held_elsewhere(absence: Absence, use: str) -> PerfkitError:
    if absence.keeper is None or not absence.keeper.is_open:
        return PerfkitError(
            f"{absence.name} is not in this process: it was held by another rank of a pipeline. "
            "Load the weights from a checkpoint into a new model."
        )
    return PerfkitError(
        f"{absence.name} is held by another rank of the pipeline, and code outside a step needs its values "
        f"({use}). Take them from self.state_dict(), or read them in training_step, validation_step, "
        "test_step or predict_step, or after fit."
    )
