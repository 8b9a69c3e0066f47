"""Small networks, traced or made up, and timers that need no hardware."""

import random
from pathlib import Path

import pytest
import torch
from pytorch_lightning import LightningModule
from torch import nn
from torch.nn import functional as F

from perfkit.formats.kernel import Kernel
from perfkit.layer_parallel.planning.hardware import Time
from perfkit.layer_parallel.planning.layers import Input, Network, SplittableLayer, layers_of
from perfkit.recompute.tracer import trace_step

SAMPLES = Path(__file__).parents[2] / "samples"
DEEPPOOL = Path(__file__).parents[3] / "shared" / "deeppool"
needs_deeppool = pytest.mark.skipif(not DEEPPOOL.is_dir(), reason="needs DeepPool's profiles in ../shared")
SHAPE = (8, 8, 8, 8)


class WorkTimer:
    """A launch, and a time in proportion to the work. With a seed, each kernel is off by its own factor."""

    def __init__(self, launch_ms=0.05, seed=None):
        self.launch_ms, self.seed, self.asked = launch_ms, seed, []

    def times(self, shards):
        self.asked += [shard.kernel for shard in shards]
        return {shard: Time(self._ms(shard.kernel)) for shard in shards}

    def traced_time(self, op, share):
        return Time(0.001)

    def _ms(self, kernel):
        factor = 1 if self.seed is None else random.Random(f"{self.seed}{kernel}").uniform(0.3, 3)
        return factor * (self.launch_ms + kernel.flops / 1e7 + kernel.traffic / 1e6)


class Builder:
    """Convolutions and adds, all on tensors of one shape."""

    def __init__(self):
        self.layers = [SplittableLayer(("", "other", 0))]

    def conv(self, source, window=3):
        padding = (window // 2,) * 2
        kernel = Kernel("conv", SHAPE, filters=SHAPE[1], window=(window, window), padding=padding)
        return self._add("conv", [source], kernel, weight_bytes=4 * SHAPE[1] ** 2 * window**2)

    def join(self, *sources):
        return self._add("add", sources, Kernel("add", SHAPE))

    def _add(self, op, sources, kernel, **fields):
        inputs = [Input(source, SHAPE, needs_gradient=source > 0) for source in sources]
        self.layers.append(
            SplittableLayer((f"layer{len(self.layers)}", op, 0), inputs, SHAPE, [kernel], **fields)
        )
        return len(self.layers) - 1

    def network(self):
        loss = SplittableLayer(("", "other", 1), [Input(len(self.layers) - 1, SHAPE)])
        return Network("Made", [list(SHAPE)], SHAPE[0], [*self.layers, loss])


def traced(model, *shape, batch_size=None, autocast=False):
    batch = torch.randn(*shape), torch.randint(2, shape[:1])

    def step():
        with torch.autocast("cpu", enabled=autocast):
            return F.cross_entropy(model(batch[0]), batch[1])

    return layers_of(trace_step(model, step, batch), batch_size)


class Branchy(nn.Module):
    """A residual add, then branches of which one forks again."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.residual = nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.narrow, self.tall, self.wide = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 4))

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.residual(x) + x)
        narrow = self.narrow(x)
        inner = torch.cat([self.tall(narrow), self.wide(narrow)], 1)
        return self.head(torch.cat([inner, F.avg_pool2d(x, 3, 1, 1)], 1))


class Task(LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        print("Users print, too.")
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def small_task():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 4))
    return Task(net), (torch.randn(8, 3, 8, 8), torch.randint(4, (8,)))
