"""Watches the ATen ops of one event, to find those in which samples meet whatever the data are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit._torch.dispatch import DispatchMode, OpOverload, schema_of
from perfkit.core.trees import tensors_among

_REDUCTIONS = frozenset(
    {"sum", "mean", "var", "var_mean", "std", "std_mean", "amax", "amin", "max", "min", "logsumexp", "prod"}
    | {"linalg_vector_norm", "norm", "median", "mm", "bmm", "mv", "dot"}
)
_ALONG_A_DIM = frozenset(
    {"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "sort", "topk", "flip", "roll"}
    | {"slice", "select", "split", "split_with_sizes", "unbind", "unfold"}
)
_GENERATORS = ("bernoulli", "rand", "rand_like", "randn", "randn_like", "uniform", "normal", "exponential")
_OPEN_END = 2**62
FIRST_ROWS = "first rows"  # of a tensor that every run has whole, as in `self.mask[: len(x)]`


class AtenOp(NamedTuple):
    """One op that could mix samples, with the shapes of its first operand and its first result."""

    name: str
    shape: tuple[int, ...]
    result: tuple[int, ...]
    dims: tuple[int, ...]


class OpWatch(DispatchMode):
    """Notes such ops. It also makes random ops constant, so that runs on different rows can be compared."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[AtenOp] = []
        self.normalises_batch = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or not all(kind is Tensor for kind in types):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            return _without_randomness(func, name, args, kwargs)
        result = func(*args, **kwargs)
        self.normalises_batch |= "batch_norm" in name and any(argument is True for argument in args)
        is_trained = name in _REDUCTIONS and any(tensor.requires_grad for tensor in tensors_among(args))
        if (
            (is_trained or name in _ALONG_A_DIM)
            and (outputs := tensors_among([result]))
            and not args[0].is_nested
        ):
            dims = () if is_trained else _dims(func, name, args, kwargs)
            self.ops.append(AtenOp(name, tuple(args[0].shape), tuple(outputs[0].shape), dims))
        return result


def _dims(func: Any, name: str, args: Any, kwargs: Any) -> tuple[int, ...]:
    parameters = schema_of(func).arguments
    given = {p.name: p.default_value for p in parameters} | kwargs
    given |= {p.name: argument for p, argument in zip(parameters, args, strict=False)}
    if (
        name == "slice"
        and not given["start"]
        and (given["end"] or _OPEN_END) >= _OPEN_END
        and given["step"] == 1
    ):
        return ()
    dims = given.get("dim", given.get("dims", given.get("dimension")))
    return tuple(dim % max(args[0].dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or ()))


def _without_randomness(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "native_dropout":
        return func(args[0], 0.0, *args[2:])
    names = [parameter.name for parameter in schema_of(func).arguments]
    if "dropout_p" in names:
        args = [
            0.0 if parameter == "dropout_p" else item for parameter, item in zip(names, args, strict=False)
        ]
        kwargs = kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {})
    result = func(*args, **kwargs)
    return result.fill_(1 if "bernoulli" in name else 0.75) if name.rstrip("_") in _GENERATORS else result


def meeting_op(whole: Sequence[AtenOp], part: Sequence[AtenOp]) -> str | None:
    """Returns an op that reduces or runs along a dimension that follows the batch size.

    A step whose ops depend on the data, as a mixture of experts' do, is compared as far as they agree.
    """
    for large, small in zip(whole, part, strict=False):
        if {large.name, small.name} == {"mm", "bmm"}:  # A product of one sample may take the other kernel.
            continue
        if large.name != small.name or len(large.shape) != len(small.shape):
            return None
        if large.name in _REDUCTIONS and large.shape != small.shape and large.result == small.result:
            return large.name
        if large.name == "slice" and large.shape == small.shape and large.result != small.result:
            return FIRST_ROWS
        if any(large.shape[dim] != small.shape[dim] for dim in large.dims if large.shape):
            return large.name
    return None
