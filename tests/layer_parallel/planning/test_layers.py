"""From a real traced step to layers."""

import pytest
import torch
import torchvision
from torch import nn

from perfkit import PerfkitError
from perfkit.formats.graph import StepGraph
from perfkit.layer_parallel.planning.configurations import configurations_of
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.planning.layers import layers_of
from perfkit.layer_parallel.planning.planner import plan_parallel
from tests.layer_parallel.planning.support import SAMPLES, Branchy, WorkTimer, traced


def outline(network):
    return [
        (*layer.key, [each.source for each in layer.inputs], " ".join(kernel.op for kernel in layer.kernels))
        for layer in network.layers
    ]


def splittable(network):
    return [layer.key[:2] for layer in network.layers if not layer.is_fixed]


def trainable_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def test_layers_are_heads_with_their_followers_at_the_planned_batch_size():
    model = Branchy()
    network = traced(model, 2, 3, 8, 8, batch_size=32)
    assert outline(network) == [
        ("", "other", 0, [], ""),
        ("stem.0", "conv", 0, [0], "conv batch_norm relu_ add_"),
        ("residual", "conv", 0, [1], "conv"),
        ("", "add", 0, [2, 1], "add relu add_"),
        ("narrow", "conv", 0, [3], "conv add_"),
        ("tall", "conv", 0, [4], "conv"),
        ("wide", "conv", 0, [4], "conv"),
        ("", "cat", 0, [5, 6], "cat"),
        ("", "pool", 0, [3], "avg_pool"),
        ("", "cat", 1, [7, 8], "cat"),
        ("head.0", "pool", 0, [9], "adaptive_pool dropout"),
        ("head.3", "linear", 0, [10], "linear"),
        ("", "other", 1, [11], ""),
    ]
    stem = network.layers[1]
    assert network.input_shapes == [[32, 3, 8, 8], [32]]
    assert (stem.shape, stem.batch_norms, stem.kernels[0].input_gradient) == ((32, 8, 8, 8), 1, False)
    assert all(layer.kernels[0].output_shape == layer.shape for layer in network.layers[1:-1])
    assert sum(layer.weight_bytes for layer in network.layers) == trainable_bytes(model)


def test_autocast_keeps_the_layers_and_halves_the_bytes():
    model = Branchy()
    plain, mixed = traced(model, 2, 3, 8, 8), traced(model, 2, 3, 8, 8, autocast=True)
    assert splittable(mixed) == splittable(plain)
    assert (mixed.layers[2].kernels[0].dtype, mixed.layers[2].inputs[0].itemsize) == ("bfloat16", 2)
    assert sum(layer.weight_bytes for layer in mixed.layers) == trainable_bytes(model)


def test_a_frozen_layer_has_nothing_to_synchronise():
    model = Branchy()
    model.stem.requires_grad_(False).eval()
    _, stem, residual, *_ = traced(model, 2, 3, 8, 8).layers
    assert (stem.weight_bytes, stem.batch_norms, stem.kernels[0].weight_gradient) == (0, 0, False)
    assert not residual.inputs[0].needs_gradient


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.up = (
            nn.Conv2d(3, 4, 1),
            nn.Conv2d(4, 4, 1),
            nn.ConvTranspose2d(4, 4, 2, 2),
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.pool, self.tokens = nn.MaxPool2d(3, 2, ceil_mode=True), nn.Linear(4, 4)
        self.dense, self.back = nn.Linear(64, 16), nn.Conv2d(4, 2, 2)

    def forward(self, x):
        x = self.pool(self.normed(self.up(self.twice(self.twice(self.first(x))))))
        x = self.tokens(x.flatten(2).transpose(1, 2)).flatten(1)
        return self.back(self.dense(x).view(-1, 4, 2, 2)).flatten(1)


def test_what_cannot_be_split_stays_data_parallel_and_is_still_counted():
    model = Unusual()
    network = traced(model, 2, 3, 4, 4, batch_size=8)
    assert splittable(network) == [("first", "conv"), ("pool", "pool"), ("dense", "linear"), ("back", "conv")]
    assert network.layers[-3].is_fixed  # the view between the last two
    pool = next(layer for layer in network.layers if layer.op == "pool")
    assert [each.by for each in configurations_of(pool, 2)] == ["single", "sample", "channel"]
    assert sum(layer.weight_bytes for layer in network.layers) == trainable_bytes(model)
    plan = plan_parallel(network, Machine(4, 1e6, 0.01), WorkTimer())
    assert {str(layer.split) for layer in plan.layers if layer.op == "other"} == {"sample over 0-3"}


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.DenseNet(4, (4, 3), 8, num_classes=2),
        lambda: torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 8, num_classes=2),
        lambda: torchvision.models.mobilenet_v3_small(width_mult=0.1, num_classes=2),
    ],
    ids=["densenet", "vit", "mobilenet"],
)
def test_other_architectures_get_a_plan(build):
    torch.manual_seed(0)
    model = build()
    network = traced(model, 2, 3, 32, 32, batch_size=8)
    plan = plan_parallel(network, Machine(4, 1e5, 0.01), WorkTimer(seed=0))
    assert sum(layer.weight_bytes for layer in network.layers) == trainable_bytes(model)
    assert sum(op == "conv" for _, op in splittable(network)) == sum(
        type(m) is nn.Conv2d for m in model.modules()
    )
    assert plan.predicted_ms <= plan.searches_ms["jia"] <= plan.searches_ms["data_parallel"]


def test_a_graph_from_before_operands_were_traced_is_refused():
    with pytest.raises(PerfkitError, match="Trace the model again"):
        layers_of(StepGraph.load(SAMPLES / "step-graph-v1.json"))
