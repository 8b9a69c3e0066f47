"""Configurations, and each part of a layer's cost against a count made another way."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.configurations import (
    Configuration,
    configurations_of,
    count_configurations,
    shards_of_layer,
)
from perfkit.layer_parallel.planning.costs import Costs, DeviceBlock
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.planning.layers import Input, Network, SplittableLayer
from tests.layer_parallel.planning.support import WorkTimer

AXES = {"single": 0, "sample": 0, "filter": 1, "channel": 1, "height": 2, "width": 3}


def two_convolutions(shape, filters=8, **geometry):
    first, second = (
        Kernel("conv", shape, filters=shape[1]),
        Kernel("conv", shape, filters=filters, **geometry),
    )
    weight_bytes = 4 * torch.Size(second.weight_shape).numel()
    layers = [
        SplittableLayer(("", "other", 0)),
        SplittableLayer(("first", "conv", 0), [Input(0, shape, needs_gradient=False)], shape, [first]),
        SplittableLayer(
            ("second", "conv", 0), [Input(1, shape)], second.output_shape, [second], weight_bytes=weight_bytes
        ),
        SplittableLayer(("", "other", 1), [Input(2, second.output_shape)]),
    ]
    return Network("Two", [list(shape)], shape[0], layers)


def costs_of(network, devices, latency_ms=0.0, **rest):
    candidates = [configurations_of(layer, devices) for layer in network.layers]
    return Costs(network, Machine(devices, 1.0, latency_ms, **rest), WorkTimer(), candidates)


def test_configurations_grow_with_the_devices_until_shards_would_be_empty():
    network = two_convolutions((16, 16, 16, 16), filters=16)
    counts = [count_configurations(network, devices)[0] for devices in (1, 2, 4, 8, 16, 32, 64)]
    assert counts == [1, 6, 11, 16, 21, 22, 22]  # Data parallelism is always one.
    assert {each.devices for each in configurations_of(network.layers[1], 6)} == {1, 2, 4, 6}
    grouped = two_convolutions((4, 8, 8, 8), groups=2).layers[2]
    assert [each.by for each in configurations_of(grouped, 2)] == ["single", "sample", "height", "width"]


@pytest.mark.parametrize(
    ("by", "shape", "filters"),
    [
        ("sample", (2, 10, 15, 16), 14),
        ("filter", (7, 10, 15, 16), 4),
        ("channel", (7, 3, 15, 16), 14),
        ("height", (7, 10, 6, 16), 14),
        ("width", (7, 10, 15, 6), 14),
    ],
)
def test_compute_is_timed_at_the_largest_shards_shape(by, shape, filters):
    layer = two_convolutions((7, 10, 15, 16), filters=14, window=(3, 3), padding=(1, 1)).layers[2]
    kernel = shards_of_layer(layer, Configuration(by, 4))[0].kernel
    assert (kernel.shape, kernel.filters) == (shape, filters)


def part(shape, configuration, index):
    mask = torch.zeros(shape)
    if 0 <= index < configuration.devices:
        mask.chunk(configuration.devices, AXES[configuration.by])[index].fill_(1)
    return mask


def read_by(kernel, configuration, index):
    """The input elements that autograd says the device's outputs depend on."""
    if configuration.by == "channel":
        return part(kernel.shape, configuration, index).bool()
    x = torch.ones(kernel.shape, requires_grad=True)
    output = F.conv2d(x, torch.ones(kernel.weight_shape), None, kernel.stride, kernel.padding)
    return torch.autograd.grad(output, x, part(output.shape, configuration, index))[0] > 0


@pytest.mark.parametrize(("window", "stride", "padding"), [(1, 1, 0), (3, 1, 1), (5, 2, 2), (3, 1, 0)])
@pytest.mark.parametrize("receiver", [DeviceBlock(0, 4), DeviceBlock(2, 2)])
def test_a_move_costs_what_its_busiest_device_sends_or_receives(window, stride, padding, receiver):
    geometry = {"window": (window,) * 2, "stride": (stride,) * 2, "padding": (padding,) * 2}
    network = two_convolutions((7, 8, 16, 13), **geometry)
    costs, (_, before, after, _) = costs_of(network, 4), network.layers
    table = costs.move_ms(2, after.inputs[0], DeviceBlock(0, 4), receiver)
    ways = [each for each in configurations_of(after, 4) if each.devices <= receiver.size]
    for made, read in itertools.product(configurations_of(before, 4), ways):
        held = torch.stack([part(before.shape, made, rank).bool() for rank in range(4)])
        needed = torch.stack([read_by(after.kernels[0], read, rank - receiver.first) for rank in range(4)])
        flows = (held[:, None] & needed[None]).flatten(2).sum(2).fill_diagonal_(0)
        sent, received = (2 * 4 * flows.sum(axis).max().item() for axis in (1, 0))  # both ways, in float32
        sent *= 4 / receiver.size  # It shares the senders' links with its sibling branches.
        found = table[costs.configurations.index(made), costs.configurations.index(read)]
        if window > 1 and read.by in ("height", "width") and made.by == read.by:
            # Which device sends a halo is averaged.
            assert received - 1e-6 <= found <= 1.3 * max(sent, received), (made, read)
        else:
            assert found == pytest.approx(max(sent, received)), (made, read)


def test_a_halo_is_one_row_each_way():
    network = two_convolutions((4, 8, 16, 16), window=(3, 3), padding=(1, 1))
    costs = costs_of(network, 2, latency_ms=5)
    table = costs.move_ms(2, network.layers[2].inputs[0], DeviceBlock(0, 2), DeviceBlock(0, 2))
    height, sample = (costs.configurations.index(Configuration(by, 2)) for by in ("height", "sample"))
    assert table[height, height] == 2 * (5 + 4 * 8 * 16 * 4)
    assert table[sample, sample] == 0


def test_sync_is_a_ring_over_the_whole_weight_and_only_where_it_is_copied():
    network = two_convolutions((8, 16, 8, 8), filters=32, window=(3, 3), padding=(1, 1))
    sync = {
        each: costs_of(network, 4).of_layer(2, each).sync_ms
        for each in configurations_of(network.layers[2], 4)
    }
    weight, output = 32 * 16 * 3 * 3 * 4, 8 * 32 * 8 * 8 * 4
    assert sync["sample", 4] == sync["height", 4] == 1.5 * weight
    assert sync["width", 2] == weight
    assert sync["single", 1] == sync["filter", 4] == 0
    assert sync["channel", 4] == 2 * 0.75 * output  # its partial sums


def test_batch_statistics_and_the_optimizer_are_counted():
    network = two_convolutions((8, 8, 8, 8))
    plain = costs_of(network, 2, latency_ms=5)
    before = {by: plain.of_layer(2, Configuration(by, 2)) for by in ("sample", "filter")}
    network.layers[2].batch_norms = 1
    costs = costs_of(network, 2, latency_ms=5, update_bandwidth=1.0)
    for by, sync, update in (("sample", 10, 256), ("filter", 0, 128)):
        after = costs.of_layer(2, Configuration(by, 2))
        assert after.sync_ms - before[by].sync_ms == pytest.approx(sync)
        assert after.compute_ms - before[by].compute_ms == pytest.approx(update)
