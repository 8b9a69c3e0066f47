"""What recompute knows about each op. Replay is opt-in: an op that is not listed here is never rerun."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.dispatch import binding_of, schema_of, unwrapped
from perfkit.core.trees import tensors_among
from perfkit.recompute.shortcuts import SHORTCUTS, Shortcut

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Each is listed with its in-place form, and gives the same bits whenever it is given the same bits.
_POINTWISE = """
    abs add addcdiv addcmul clamp clamp_max clamp_min cos div elu erf exp expm1 gelu hardsigmoid hardswish
    hardtanh leaky_relu lerp log log1p masked_fill mish mul neg pow reciprocal relu rsqrt sigmoid silu sin
    sqrt sub tanh threshold tril triu eq ne gt ge lt le bitwise_and bitwise_not bitwise_or logical_not
"""
_OTHER = """
    _prelu_kernel glu maximum minimum rsub softplus where
    _to_copy cat clone constant_pad_nd embedding flip gather index index_select pixel_shuffle
    pixel_unshuffle reflection_pad2d repeat replication_pad2d roll stack
    full full_like new_ones new_zeros ones ones_like zeros zeros_like
    _log_softmax _safe_softmax _softmax amax linalg_vector_norm mean sum var
    addmm baddbmm bmm convolution mm
    _adaptive_avg_pool2d avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _weight_norm_interface cudnn_batch_norm native_batch_norm native_group_norm
    native_layer_norm _fused_rms_norm
    _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_cudnn_attention
    bernoulli native_dropout rand rand_like randn randn_like
"""
_FILLS = frozenset(("bernoulli_", "copy_", "fill_", "normal_", "uniform_", "zero_"))
REPLAYABLE = frozenset((*_POINTWISE.split(), *(f"{name}_" for name in _POINTWISE.split()), *_OTHER.split()))
REPLAYABLE |= _FILLS

# Schemas hide these: batch norm writes its running statistics, collectives write their tensors, and
# `_unsafe_view` aliases its input.
_RUNNING_STATISTICS = ("running_mean", "running_var")
_HIDDEN_VIEWS = frozenset(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"))

_BINDINGS: dict[str, Callable[..., Any]] = {  # of the commonest ops
    f"aten.{name}": binding_of(name.partition(".")[0])
    for name in (
        *("add.Tensor", "add_.Tensor", "mul.Tensor", "relu.default", "relu_.default", "tanh.default"),
        *("addmm.default", "bmm.default", "mm.default", "clone.default", "pow.Tensor_Scalar"),
        *("expand.default", "permute.default", "t.default", "transpose.int", "view.default"),
        *("native_layer_norm.default", "_safe_softmax.default", "empty_like.default", "where.self"),
        *("detach.default", "select.int", "split.Tensor", "unsqueeze.default"),
    )
}


@dataclass(frozen=True, slots=True)
class OpInfo:
    """What recompute needs to know of one op: what it writes, and whether it can be replayed."""

    func: Any
    call: Callable[..., Any]  # the same op, by the quickest way in
    name: str
    is_view: bool
    is_aten: bool
    replayable: bool
    in_place: bool  # Writes its first argument, and nothing else.
    random: bool
    fills: bool  # Writes its first argument without reading it.
    writes: tuple[tuple[int, str], ...]  # position and name
    may_write_any: bool  # It declares no write, but its schema was inferred, or it returns nothing.
    statistics: tuple[int, ...]  # positions of running statistics
    training_flag: int | None
    shortcuts: dict[int, Shortcut]  # by output

    def hidden_writes(self, args: Args) -> tuple[int, ...]:
        return self.statistics if self.training_flag is None or args[self.training_flag] else ()

    def written(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]
        targets += map(args.__getitem__, self.hidden_writes(args))
        return tensors_among(targets)


@functools.cache
def describe(func: Any) -> OpInfo:
    schema = schema_of(func)
    is_aten = func.namespace == "aten"
    name = schema.name.removeprefix("aten::").replace("::", ".")
    names = [argument.name for argument in schema.arguments]
    writes = tuple(
        (at, argument.name)
        for at, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write) or func.namespace == "c10d"
    )
    updates_statistics = "batch_norm" in name and not any(
        part in name for part in ("backward", "no_training", "no_update", "functional")
    )
    in_place = name.endswith("_") and [at for at, _ in writes] == [0]
    return OpInfo(
        func=func,
        call=_BINDINGS.get(str(func)) or unwrapped(func),
        name=name,
        is_view=func.is_view or name in _HIDDEN_VIEWS or func.namespace in ("prim", "profiler"),
        is_aten=is_aten,
        replayable=is_aten and name in REPLAYABLE and (in_place or not writes),
        in_place=in_place and not updates_statistics,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        fills=name in _FILLS,
        writes=writes,
        may_write_any=not is_aten and not writes and (names[:1] == ["_0"] or not schema.returns),
        statistics=tuple(names.index(n) for n in _RUNNING_STATISTICS if updates_statistics and n in names),
        training_flag=names.index("training") if updates_statistics and "training" in names else None,
        shortcuts=SHORTCUTS.get(name, {}) if is_aten else {},
    )


def outputs_of(result: Any) -> tuple[Any, ...] | list[Any]:
    return result if isinstance(result, tuple | list) else (result,)
