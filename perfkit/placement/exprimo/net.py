"""Reads Exprimo's nets: JSON files that list layers and their parents, in NHWC, with optional devices."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.formats.files import read_json, validate
from perfkit.formats.limits import MAX_LAYERS
from perfkit.formats.names import nearest_names

Devices = int | list[int]  # A list shards a layer's output channels over those devices.
Four = Annotated[list[PositiveInt], Field(min_length=4, max_length=4)]
Activation = Literal["relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "swish", "sigmoid", "tanh"]
_Keyword = BeforeValidator(lambda it: (it and str(it).strip().lower().removeprefix("none")) or None)
# Other tools' fields that change what a layer computes, each with its harmless values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("group", "groups", "num_groups", "depth_multiplier"), (1,)),
    **dict.fromkeys(("dilation", "dilations", "dilation_rate", "rate"), (1, [1, 1], [1, 1, 1, 1])),
    **dict.fromkeys(("bias", "use_bias", "bias_term"), (True,)),
    "data_format": ("NHWC",),
    "operation": ("add", "sum", "SUM"),
}
_NEEDS = {
    "Input": ("tensor",),
    "Convolution": ("filter", "strides", "padding"),
    "Pooling": ("ksize", "strides", "padding"),
    "AvgPool": ("ksize", "strides", "padding"),
    "InnerProduct": ("num_outputs",),
    "Concatenate": ("dim",),
    "Dropout": (),
    "Elementwise": (),
    "Softmax": (),
    "Block": ("layers",),
}


class LayerSpec(BaseModel, frozen=True, allow_inf_nan=False):
    """One entry of `layers`."""

    type: str
    parents: list[str] = Field(default_factory=list)
    device: NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    tensor: Annotated[list[PositiveInt], Field(min_length=2)] | None = None
    filter: Annotated[list[int], Field(min_length=4, max_length=4)] | None = None
    ksize: Four | None = None
    strides: Four | None = None
    padding: (
        Annotated[Literal["SAME", "VALID"], BeforeValidator(lambda it: str(it).strip().upper())] | None
    ) = None
    num_outputs: PositiveInt | None = None
    num_classes: PositiveInt | None = None
    dim: int | None = None
    dropout_keep_prob: Annotated[float, Field(gt=0, le=1)] = 0.5
    activation_fn: Annotated[Activation | None, _Keyword] = "relu"
    normalizer_fn: Annotated[Literal["batch_norm"] | None, _Keyword] = None
    layers: dict[str, Any] | None = Field(None, max_length=MAX_LAYERS)
    endpoint: str | None = None


class _NetFile(BaseModel):
    name: str = "net"
    layers: dict[str, Any] = Field(min_length=1, max_length=MAX_LAYERS)


@dataclass(frozen=True)
class NetLayer:
    """One layer of a net whose blocks have been flattened, with its parents' full names."""

    name: str
    spec: LayerSpec
    parents: tuple[str, ...]
    device: Devices
    path: tuple[str, ...]  # its keys in the file


@dataclass(frozen=True)
class Net:
    """A model described by an Exprimo net file."""

    name: str
    source: str
    layers: dict[str, NetLayer]  # in the file's order
    data: dict[str, Any]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Net:
        return cls.from_data(read_json(path), str(path))

    @classmethod
    def from_data(cls, data: Any, source: str) -> Net:
        file = validate(_NetFile, data, source)
        found: dict[str, NetLayer] = {}
        for layer in _flatten(file.layers, source):
            if found.setdefault(layer.name, layer) is not layer:
                raise PerfkitError(f"{source}: two layers are named {layer.name!r}. Rename one.")
            if len(found) > MAX_LAYERS:
                raise PerfkitError(f"{source}: more layers than the limit of {MAX_LAYERS:,}. Merge some.")
        layers = {
            name: replace(layer, parents=tuple(_resolve(at, layer, found, source) for at in layer.parents))
            for name, layer in found.items()
            if layer.spec.type != "Block"
        }
        net = cls(file.name, source, layers, data)
        net.in_order()
        return net

    def children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {name: [] for name in self.layers}
        for layer in self.layers.values():
            for parent in layer.parents:
                children[parent].append(layer.name)
        return children

    def in_order(self) -> list[NetLayer]:
        """Returns the layers with parents first. Taking ready layers from a stack keeps a branch together."""
        children = self.children()
        waiting = {name: len(layer.parents) for name, layer in self.layers.items()}
        ready = [name for name in reversed(waiting) if not waiting[name]]
        order = []
        while ready:
            order.append(self.layers[ready.pop()])
            for child in children[order[-1].name]:
                waiting[child] -= 1
                if not waiting[child]:
                    ready.append(child)
        if len(order) < len(self.layers):
            cycle = " <- ".join(self._cycle_among({name for name, count in waiting.items() if count}))
            raise PerfkitError(
                f"{self.source}: the parents form a cycle: {cycle}. Remove one of those parents."
            )
        return order

    def _cycle_among(self, stuck: set[str]) -> list[str]:
        walk: dict[str, int] = {}
        name = next(name for name in self.layers if name in stuck)
        while name not in walk:
            walk[name] = len(walk)
            name = next(parent for parent in self.layers[name].parents if parent in stuck)
        return [*list(walk)[walk[name] :], name]

    def placement(self) -> dict[str, Devices]:
        return {name: layer.device for name, layer in self.layers.items()}

    def with_devices(self, placement: Mapping[str, Devices], score: float) -> dict[str, Any]:
        """Returns the file's data with a `device` on each layer, and the `score`."""
        data = copy.deepcopy(self.data)
        for name, layer in self.layers.items():
            entry = data
            for key in layer.path:
                entry = entry["layers"][key]
            entry["device"] = placement[name]
        return data | {"score": score}


def _flatten(entries: Mapping[str, Any], source: str, block: NetLayer | None = None) -> Iterator[NetLayer]:
    for key, entry in entries.items():
        path = (*block.path, key) if block else (key,)
        name = "/".join(path)
        spec = _read_spec(entry, f"{source}: layer {name!r}")
        parents = tuple(f"{block.name}/{at}" if block and at in entries else at for at in spec.parents)
        if block and not parents and spec.type != "Input":
            parents = block.parents
        if spec.type != "Block" and bool(parents) == (spec.type == "Input"):
            raise PerfkitError(
                f"{source}: layer {name!r}: an Input must have no parents, and other layers need one. "
                'Correct its "parents".'
            )
        device = spec.device if spec.device is not None else block.device if block else 0
        layer = NetLayer(name, spec, parents, device, path)
        yield layer
        if spec.type == "Block":
            yield from _flatten(spec.layers or {}, source, layer)


def _read_spec(entry: Any, where: str) -> LayerSpec:
    spec = validate(LayerSpec, entry, where)
    kind = next((kind for kind in _NEEDS if kind.lower() == spec.type.strip().lower()), None)
    if kind is None:
        raise PerfkitError(f"{where}: unknown layer type {spec.type!r}. Use one of {', '.join(_NEEDS)}.")
    for field in entry.keys() - LayerSpec.model_fields.keys():
        if meant := get_close_matches(field.strip().lower(), LayerSpec.model_fields, n=1, cutoff=0.8):
            raise PerfkitError(f"{where}: unknown field {field!r}. Write {meant[0]!r}.")
        if (neutral := _NEUTRAL.get(field.strip().lower())) is None:
            warn(f"A net's field {field!r} is ignored.")
        elif entry[field] not in neutral:
            raise PerfkitError(
                f"{where}: {field}={entry[field]!r} is not supported, and ignoring it would change the "
                "layer. Remove it, or give a torch model instead of a net."
            )
    for field in ("activation_fn", "normalizer_fn"):
        if kind != "Convolution" and field in entry and getattr(spec, field):
            warn(f"A net's {field!r} is ignored, except in a Convolution.")
    for field in _NEEDS[kind]:
        if getattr(spec, field) is None:
            raise PerfkitError(f"{where}: a {kind} needs {field!r}. Add it.")
    if spec.filter and any(size < 1 and (at, size) != (2, -1) for at, size in enumerate(spec.filter)):
        raise PerfkitError(
            f"{where}: filter: {spec.filter} has a negative or zero size. Give positive sizes; "
            "only the third may be -1."
        )
    return spec.model_copy(update={"type": kind})


def _resolve(parent: str, child: NetLayer, found: Mapping[str, NetLayer], source: str) -> str:
    """Returns the layer that a parent's name refers to. A block's name refers to its endpoint."""
    while parent in found and found[parent].spec.type == "Block":
        endpoint = found[parent].spec.endpoint
        if endpoint is None:
            raise PerfkitError(
                f"{source}: layer {child.name!r}: its parent {parent!r} is a block with no "
                '"endpoint". Add one.'
            )
        parent = f"{parent}/{endpoint}"
    if parent not in found:
        raise PerfkitError(
            f"{source}: layer {child.name!r}: unknown parent {parent!r}. "
            f"The nearest are {nearest_names(parent, found)}."
        )
    return parent
