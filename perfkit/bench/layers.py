"""The layers that a sweep can name. Built-in ones take the options of Opacus's benchmarks."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from perfkit.bench.workload import Workload
from perfkit.errors import PerfkitError
from perfkit.formats.files import Record, validate
from perfkit.formats.names import nearest_names

Shape = tuple[PositiveInt, ...]
Image = Annotated[Shape, Field(min_length=1, max_length=3)]
Builder = Callable[[int], Workload]  # takes the batch size


def _sum_of_first(outputs: tuple[Tensor, ...]) -> Tensor:
    return outputs[0].sum()


class _Options(Record):
    input_shape: Shape = ()

    def build(self, batch_size: int) -> Workload:
        raise NotImplementedError

    def for_module(self, *also_left_out: str) -> dict[str, Any]:
        return self.model_dump(exclude={"input_shape", *also_left_out})


class Linear(_Options):
    """The options of the built-in layer `linear`."""

    in_features: PositiveInt = 512
    out_features: PositiveInt = 512
    bias: bool = True

    def build(self, batch_size: int) -> Workload:
        module = nn.Linear(**self.for_module())
        return Workload(module, (torch.randn(batch_size, *self.input_shape, self.in_features),))


class Conv(_Options):
    """The options of `conv`. The length of `input_shape` chooses 1d, 2d or 3d."""

    input_shape: Image = (16, 16)
    in_channels: PositiveInt = 16
    out_channels: PositiveInt = 16
    kernel_size: PositiveInt | Shape = 3
    stride: PositiveInt | Shape = 1
    padding: NonNegativeInt | tuple[NonNegativeInt, ...] | Literal["same", "valid"] = 0
    dilation: PositiveInt | Shape = 1
    groups: PositiveInt = 1
    bias: bool = True
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"

    def build(self, batch_size: int) -> Workload:
        module = getattr(nn, f"Conv{len(self.input_shape)}d")(**self.for_module())
        return Workload(module, (torch.randn(batch_size, self.in_channels, *self.input_shape),))


class LayerNorm(_Options):
    """The options of `layer_norm`."""

    input_shape: Annotated[Shape, Field(min_length=1)] = (32, 256)
    D: PositiveInt = 1  # how many of the last dimensions are normalised
    eps: float = 1e-5
    elementwise_affine: bool = True

    def build(self, batch_size: int) -> Workload:
        module = nn.LayerNorm(list(self.input_shape[-self.D :]), **self.for_module("D"))
        return Workload(module, (torch.randn(batch_size, *self.input_shape),))


class InstanceNorm(_Options):
    """The options of `instance_norm`."""

    input_shape: Image = (64,)
    num_features: PositiveInt = 256
    eps: float = 1e-5
    affine: bool = True
    track_running_stats: bool = False

    def build(self, batch_size: int) -> Workload:
        module = getattr(nn, f"InstanceNorm{len(self.input_shape)}d")(**self.for_module())
        return Workload(module, (torch.randn(batch_size, self.num_features, *self.input_shape),))


class GroupNorm(_Options):
    """The options of `group_norm`."""

    input_shape: Shape = (64,)
    num_groups: PositiveInt = 16
    num_channels: PositiveInt = 256
    eps: float = 1e-5
    affine: bool = True

    def build(self, batch_size: int) -> Workload:
        module = nn.GroupNorm(**self.for_module())
        return Workload(module, (torch.randn(batch_size, self.num_channels, *self.input_shape),))


class Embedding(_Options):
    """The options of `embedding`."""

    input_shape: Shape = (32,)
    num_embeddings: PositiveInt = 2000
    embedding_dim: PositiveInt = 100
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    def build(self, batch_size: int) -> Workload:
        module = nn.Embedding(**self.for_module())
        return Workload(module, (torch.randint(self.num_embeddings, (batch_size, *self.input_shape)),))


class _Sequences(Record):
    bias: bool = True
    dropout: float = Field(0.0, ge=0, le=1)
    batch_first: bool = False

    def workload(self, module: nn.Module, batch_size: int, *shapes: tuple[int, int]) -> Workload:
        inputs = tuple(
            torch.randn((batch_size, length, width) if self.batch_first else (length, batch_size, width))
            for length, width in shapes
        )
        return Workload(module, inputs, loss_fn=_sum_of_first, batch_dim=0 if self.batch_first else 1)


class Attention(_Sequences):
    """The options of `mha`, multi-head attention."""

    source_seq_len: PositiveInt = 32
    targ_seq_len: PositiveInt = 16
    embed_dim: PositiveInt = 64
    num_heads: PositiveInt = 4
    add_bias_kv: bool = False
    add_zero_attn: bool = False
    kdim: PositiveInt | None = None
    vdim: PositiveInt | None = None

    def build(self, batch_size: int) -> Workload:
        module = nn.MultiheadAttention(**self.model_dump(exclude={"source_seq_len", "targ_seq_len"}))
        keys, values = (self.source_seq_len, module.kdim), (self.source_seq_len, module.vdim)
        return self.workload(module, batch_size, (self.targ_seq_len, self.embed_dim), keys, values)


class Gru(_Sequences):
    """The options of `gru`, which the other recurrent layers share."""

    kind: ClassVar[type[nn.RNNBase]] = nn.GRU
    seq_len: PositiveInt = 16
    input_size: PositiveInt = 64
    hidden_size: PositiveInt = 64
    num_layers: PositiveInt = 1
    bidirectional: bool = False

    def build(self, batch_size: int) -> Workload:
        module = self.kind(**self.model_dump(exclude={"seq_len"}))
        return self.workload(module, batch_size, (self.seq_len, self.input_size))


class Rnn(Gru):
    """The options of `rnn`."""

    kind = nn.RNN
    nonlinearity: Literal["tanh", "relu"] = "tanh"


class Lstm(Gru):
    """The options of `lstm`."""

    kind = nn.LSTM
    proj_size: NonNegativeInt = 0


LAYERS: dict[str, Any] = {
    "linear": Linear,
    "conv": Conv,
    "layer_norm": LayerNorm,
    "instance_norm": InstanceNorm,
    "group_norm": GroupNorm,
    "embedding": Embedding,
    "mha": Attention,
    "rnn": Rnn,
    "gru": Gru,
    "lstm": Lstm,
}


class _Imported(Record):
    """The options that are not passed on to an imported layer."""

    input_shape: Shape | None = None
    batch_dim: NonNegativeInt = 0


def builder_of(name: str, given: Mapping[str, Any], where: str) -> Builder:
    """Returns a function that builds the layer for a batch size. Errors name the entry as `where`."""
    options = dict(given)
    kind = str(options.pop("layer", name))
    if known := built_in(kind, [*LAYERS, "multi_head_attention"]):
        return validate(LAYERS.get(known, Attention), options, where).build
    function = imported(kind, LAYERS, where)
    ours = validate(
        _Imported, {key: options.pop(key) for key in _Imported.model_fields & options.keys()}, where
    )
    if ours.input_shape is None and isinstance(function, type) and issubclass(function, nn.Module):
        raise PerfkitError(f'{where}: {kind} needs an input. Add "input_shape", the shape of one sample.')
    return partial(_build_imported, function, options, ours)


def _build_imported(
    function: Callable[..., Any], options: dict[str, Any], ours: _Imported, batch_size: int
) -> Workload:
    if ours.input_shape is None:
        made = function(batch_size=batch_size, **options)
    else:
        shape = list(ours.input_shape)
        shape.insert(ours.batch_dim, batch_size)
        made = function(**options), torch.randn(shape)
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        wanted = "a module" if ours.input_shape is not None else "a module and its inputs"
        raise PerfkitError(f"the layer's function must return {wanted}")
    module, inputs = made
    if isinstance(inputs, Mapping):
        return Workload(module, (), dict(inputs), batch_dim=ours.batch_dim)
    positional = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    return Workload(module, positional, batch_dim=ours.batch_dim)


def built_in(typed: str, names: Iterable[str]) -> str | None:
    """Returns the name that matches `typed`, ignoring letter case and separators, or None."""

    def bare(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).lower()

    return next((name for name in names if bare(name) == bare(typed)), None)


def imported(path: str, built_ins: Iterable[str], where: str) -> Callable[..., Any]:
    hint = "an import path such as package.module:name"
    if "." not in path and ":" not in path:
        nearest = nearest_names(path.strip().lower(), built_ins)
        raise PerfkitError(f"{where}: {path!r} is not built in. Give one of {nearest}, or {hint}.")
    try:
        found = pkgutil.resolve_name("".join(path.split()))
    except Exception as error:
        raise PerfkitError(f"{where}: {path!r} cannot be imported ({error}). Give {hint}.") from None
    if not callable(found):
        raise PerfkitError(f"{where}: {path!r} is neither a class nor a function. Give {hint}.")
    return found
