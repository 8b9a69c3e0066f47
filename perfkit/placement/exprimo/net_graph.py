"""The layer graph of an Exprimo net."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.run_config import SimulatorOptions
from perfkit.placement.exprimo.net import Devices, LayerSpec, Net, NetLayer
from perfkit.placement.exprimo.net_costs import FLOAT_BYTES, costs_of
from perfkit.simulator.layer_graph import Layer, LayerGraph, roofline_ms

_JOIN = LayerSpec(type="Concatenate", dim=-1, layers=None)


def graph_of_net(net: Net, hardware: DeviceGraph, options: SimulatorOptions) -> LayerGraph:
    order = net.in_order()
    costs = costs_of(net, order, options.batch_size)
    index = {layer.name: at for at, layer in enumerate(order)}
    layers = []
    for layer in order:
        size, weights = prod(costs[layer.name].shape) * FLOAT_BYTES, costs[layer.name].weights * FLOAT_BYTES
        parents = tuple(index[parent] for parent in layer.parents)
        layers.append(Layer(layer.name, layer.name, parents, size, size, resident=weights))
    work = np.array([(cost.forward, cost.backward) for cost in costs.values()], dtype=float).swapaxes(0, 1)
    children = net.children()
    return LayerGraph(
        model=net.name,
        layers=layers,
        children=[[index[child] for child in children[layer.name]] for layer in order],
        times_ms=roofline_ms(
            work[..., 0], work[..., 1:] * FLOAT_BYTES, hardware.devices, options.simulator_comp_penalty
        ),
        input_shapes=[list(costs[layer.name].shape) for layer in order if not layer.parents],
    )


def most_shards(spec: LayerSpec) -> int:
    return spec.filter[3] if spec.filter and spec.type == "Convolution" else 1


def placed_net(net: Net, placement: Mapping[str, Devices]) -> Net:
    """Returns the net with one device on each layer.

    A layer with several becomes a layer on each, with a share of its output channels. Each reader
    joins the shares on its own device.
    """
    parts = {name: _shards(layer, placement[name], net.source) for name, layer in net.layers.items()}
    layers, joins = [], []
    for part in (part for own in parts.values() for part in own):
        names = {at: f"{part.name}_conc_{at}" for at in part.parents if len(parts[at]) > 1}
        for parent, name in names.items():
            joins.append(NetLayer(name, _JOIN, tuple(shard.name for shard in parts[parent]), part.device, ()))
        layers.append(
            replace(part, parents=tuple(names.get(at, at) for at in part.parents)) if names else part
        )
    named = {layer.name: layer for layer in (*layers, *joins)}
    if len(named) < len(layers) + len(joins):
        raise PerfkitError(
            f"{net.source}: a layer name with _shard or _conc_ clashes with a generated one. Rename it."
        )
    return replace(net, layers=named)


def _shards(layer: NetLayer, devices: Devices, source: str) -> list[NetLayer]:
    devices = [devices] if isinstance(devices, int) else devices
    if len(devices) == 1:
        return [NetLayer(layer.name, layer.spec, layer.parents, devices[0], layer.path)]
    if len(devices) > most_shards(layer.spec):
        raise PerfkitError(
            f"{source}: layer {layer.name!r} cannot be sharded over {devices}: only a Convolution can, "
            "with an output channel or more on each. Give it fewer devices."
        )
    *window, channels = layer.spec.filter or []
    share, extra = divmod(channels, len(devices))
    specs = [layer.spec.model_copy(update={"filter": [*window, share + more]}) for more in (0, 1)]
    return [
        NetLayer(f"{layer.name}_shard{at}", specs[at < extra], layer.parents, device, layer.path)
        for at, device in enumerate(devices)
    ]
