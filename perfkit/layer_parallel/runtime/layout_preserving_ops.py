"""The rules for ops that keep their input's layout: pointwise ones, BatchNorm, dropout and flattening."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.formats.parallel_plan import LayerKey, Split
from perfkit.layer_parallel.runtime.batch_norm import shared_batch_norm
from perfkit.layer_parallel.runtime.choices import can_split
from perfkit.layer_parallel.runtime.exchange import idle
from perfkit.layer_parallel.runtime.layers import Kernel, choose
from perfkit.layer_parallel.runtime.layouts import Partition, volume
from perfkit.layer_parallel.runtime.split_tensor import ShardedValue, handle_of, to_data_parallel
from perfkit.layer_parallel.runtime.step import SplitStep, shape_of, sharded_value_of

_POINTWISE = """
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus hardtanh hardswish hardsigmoid
    add sub mul div neg abs exp log sqrt rsqrt square erf pow clamp clip clamp_min clamp_max maximum minimum
    clone float double half bfloat16 to __rsub__ __rdiv__ __pow__
"""
_SETTINGS = bool | str | torch.dtype | torch.memory_format | None


def _place(step: SplitStep, input: Tensor, op: str) -> tuple[LayerKey, Split]:
    """Returns the op's key and split: its input's, unless a mapping names this very module."""
    follows, sharded = step.split_after(input), sharded_value_of(input)
    if step.choices.layout_preserving:
        key = step.key_of(op)
        split = step.choices.layout_preserving.get(key[0])
        if split and can_split(split, len(sharded.shape if sharded else input.shape)):
            return key, split
    return (sharded.producer if sharded else "", op, 0), follows


def _read_as(step: SplitStep, sharded: ShardedValue, partition: Partition, key: LayerKey) -> Tensor:
    return step.read(sharded, sharded.layout_under(partition), key)


def pointwise(step: SplitStep, func: Kernel, *args: Any, **kwargs: Any) -> Tensor | None:
    tensors = [value for value in args if isinstance(value, Tensor)]
    others = [value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor | _SETTINGS)]
    if not tensors or tensors[0] is not args[0] or any(isinstance(v, Tensor) for v in kwargs.values()):
        return None
    name, first, seen_as = func.__name__, tensors[0], shape_of(tensors[0])
    if any(shape_of(tensor) != seen_as for tensor in tensors[1:]):
        return None
    if name in ("add", "add_") and len(tensors) == 2 and len(seen_as) in (2, 4):
        key = step.key_of("add")
        split = choose(step, key, first, len(seen_as))
    elif step.choices.layout_preserving or all(map(sharded_value_of, tensors)):
        key, split = _place(step, first, name)
    else:
        return None
    writes = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
    moves = name == "to" and not all(isinstance(v, torch.dtype) for v in (*args[1:], *kwargs.values()))
    if (
        split == step.data_parallel_split
        or moves
        or not all(isinstance(value, int | float) for value in others)
    ):
        return None
    if (writes and not sharded_value_of(first)) or len(seen_as) < 2:
        return None
    sources = [
        source for tensor in tensors if (source := sharded_value_of(tensor) or step.operand(tensor, key))
    ]
    if len(sources) < len(tensors) or any(source.shape != sources[0].shape for source in sources):
        return None
    source, partition = sources[0], Partition.of_output(split)
    if key[1] == "add":
        step.ran[key] = split
    step.note_numbers(source, tuple(others))
    if writes:  # All who hold the tensor see the write, so the tensor itself moves.
        source.set_local(source.moved_to(source.layout_under(partition)), partition)
    parts = iter(
        [
            source.local if writes else _read_as(step, source, partition, key),
            *(_read_as(step, s, partition, key) for s in sources[1:]),
        ]
    )
    local = func(*(next(parts) if isinstance(value, Tensor) else value for value in args), **kwargs)
    if writes:
        source.set_local(local, partition)
        source.writes, source.later_reads, source.was_read_in_parts = source.writes + 1, None, False
        return handle_of(source, seen_as)
    if local is source.moved_to(source.layout_under(partition)):  # A cast to the type that it has.
        return first
    return step.result(local, source.shape, source.rows, partition, key[0] or source.producer, seen_as)


def dropout(
    step: SplitStep, func: Kernel, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    if not sharded_value_of(input) or not 0 <= p < 1:
        return None
    if not training or not p:
        return input

    def drop(local: Tensor) -> Tensor:
        # Ranks often share a seed, and would then drop the same places of each part of one sample.
        generator = torch.Generator(local.device)
        generator.manual_seed(int(torch.randint(2**31, (), device="cpu")) + step.rank)
        mask = torch.empty_like(local).bernoulli_(1 - p, generator=generator).div_(1 - p)
        return local.mul_(mask) if inplace else local * mask

    drop.__name__ = "dropout_" if inplace else "dropout"
    return pointwise(step, drop, input)


def flattening(step: SplitStep, func: Kernel, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Returns another view of the same sharded value. The linear layer that reads it moves the data."""
    sharded, shape = sharded_value_of(input), shape_of(input)
    if not sharded or len(shape) > len(sharded.shape) or any(isinstance(value, Tensor) for value in args):
        return None
    seen = func(torch.empty(shape, dtype=sharded.local.dtype, device="meta"), *args, **kwargs)
    if seen.dtype != sharded.local.dtype or seen.shape not in (shape, (shape[0], math.prod(shape[1:]))):
        return None
    return handle_of(sharded, seen.shape)


def contiguous(step: SplitStep, func: Kernel, input: Tensor, **kwargs: Any) -> Tensor | None:
    return input if sharded_value_of(input) and not kwargs else None


def batch_norm(
    step: SplitStep,
    func: Kernel,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """Normalises with the whole batch's statistics. It acts on data-parallel input too."""
    running, source, partition = (running_mean, running_var), None, step.data_parallel
    if not step.may_split:
        step.may_rerun = True
    elif all(tensor is None or isinstance(tensor, torch.nn.Parameter) for tensor in (weight, bias)):
        key, split = _place(step, input, "batch_norm")
        if split != step.data_parallel_split and (source := step.operand(input, key)):
            partition = Partition.of_output(split)
    step.statistics.before_use(running, partition)
    shares = training and partition.dim != 1 and len(partition.ranks) > 1
    group = step.group.form_group(partition.ranks, "activations") if shares else None
    if shares and step.is_open:
        step.ran_together.append(step.paths.current())
    if source is None:
        if not shares:
            return None
        return shared_batch_norm(to_data_parallel(input), weight, bias, running, momentum, eps, group)
    local, box = _read_as(step, source, partition, key), source.layout_under(partition)[step.rank]
    if shares and step.rank in partition.ranks:
        local = shared_batch_norm(local, weight, bias, running, momentum, eps, group)
    elif volume(box):
        own = (None if t is None else t[slice(*box[1])] for t in (*running, weight, bias))
        local = func(local, *own, training, momentum, eps)
    else:
        local = idle(box, local.dtype, local, weight, bias)
    if training:
        step.statistics.updated(running, partition)
    return step.result(local, source.shape, source.rows, partition, key[0])


def _named(*names: str) -> list[Any]:
    found = (getattr(owner, name, None) for name in names for owner in (torch, Tensor, F))
    return [function for function in found if callable(function)]


RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys(_named(*_POINTWISE.split(), *(f"{name}_" for name in _POINTWISE.split())), pointwise),
    **dict.fromkeys(_named("flatten", "view", "reshape"), flattening),
    Tensor.contiguous: contiguous,
    F.dropout: dropout,
}
