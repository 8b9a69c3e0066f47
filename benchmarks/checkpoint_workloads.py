"""The models that the checkpoint benchmarks run, and the blocks that a user would mark by hand in each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor, nn


@dataclass(frozen=True)
class Row:
    batch_size: int
    share: float  # the memory to reach
    ogc_time: float | None = None  # OptimalGradCheckpointing's published time at that memory, on a GPU


# Shares and times: Feng and Huang, "Optimal Gradient Checkpoint Search for Arbitrary Computation Graphs",
# CVPR 2021. Batches are smaller than theirs, so that a CPU gets through them.
ROWS = {
    "alexnet": Row(96, 0.66, 1.34),
    "vgg11": Row(4, 0.78, 1.34),
    "vgg13": Row(4, 0.69, 1.33),
    "vgg16": Row(4, 0.69, 1.32),
    "vgg19": Row(4, 0.69, 1.33),
    "resnet18": Row(16, 0.65, 1.30),
    "resnet34": Row(8, 0.45, 1.35),
    "resnet50": Row(4, 0.37, 1.31),
    "resnet101": Row(4, 0.26, 1.35),
    "resnet152": Row(4, 0.19, 1.37),
    "densenet121": Row(4, 0.22, 1.34),
    "densenet161": Row(4, 0.18, 1.36),
    "densenet169": Row(4, 0.18, 1.32),
    "densenet201": Row(4, 0.15, 1.53),
    "inception_v3": Row(4, 0.29, 1.29),
    "cells": Row(32, 0.20),
    "gpt2": Row(4, 0.37),
    "vit": Row(4, 0.37),
}
_BLOCKS = ("BasicBlock", "Bottleneck", "_DenseLayer", "EncoderBlock", "Cell", "Stage")
_BLOCKS += ("GPT2Block", "LlamaDecoderLayer")


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    batch: tuple[Tensor, Tensor]

    def on(self, device: str, autocast: torch.dtype | None) -> "Workload":
        loss = (
            self.loss
            if autocast is None
            else torch.autocast(device, autocast, cache_enabled=False)(self.loss)
        )
        return Workload(self.model.to(device), loss, tuple(tensor.to(device) for tensor in self.batch))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    names = {module: type(module).__name__ for module in model.modules()}
    return [
        m for m, name in names.items() if name in _BLOCKS or (name[:-1] == "Inception" and m is not model)
    ]


class Stage(nn.Sequential):
    """The layers of a VGG or an AlexNet up to a pooling."""


def _separable(channels: int, kernel: int, dilation: int = 1) -> nn.Module:
    depthwise = nn.Conv2d(channels, channels, kernel, padding="same", dilation=dilation, groups=channels)
    return nn.Sequential(nn.ReLU(), depthwise, nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))


class Cell(nn.Module):
    """A NAS-style cell: it reads the two cells before it, and each node adds two ops on earlier nodes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.entries = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(4 * channels, channels, 1), nn.BatchNorm2d(channels))
            for _ in "ab"
        )
        self.sources = [(0, 1), (0, 1), (1, 2), (0, 3)]
        pool = nn.AvgPool2d(3, 1, 1)
        left = [_separable(channels, 3), _separable(channels, 5), _separable(channels, 3), nn.Identity()]
        right = [_separable(channels, 3), pool, nn.Identity(), _separable(channels, 3, 2)]
        self.left, self.right = nn.ModuleList(left), nn.ModuleList(right)

    def forward(self, before_last: Tensor, last: Tensor) -> Tensor:
        nodes = [entry(x) for entry, x in zip(self.entries, (before_last, last), strict=True)]
        for (a, b), left, right in zip(self.sources, self.left, self.right, strict=True):
            nodes.append(left(nodes[a]) + right(nodes[b]))
        return torch.cat(nodes[2:], 1)


class CellNetwork(nn.Module):
    def __init__(self, channels: int = 16, cells: int = 12) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 4 * channels, 3, padding=1)
        self.cells = nn.ModuleList(Cell(channels) for _ in range(cells))
        self.head = nn.Linear(4 * channels, 10)

    def forward(self, x: Tensor) -> Tensor:
        before_last = last = self.stem(x)
        for cell in self.cells:
            before_last, last = last, cell(before_last, last)
        return self.head(last.mean((2, 3)))


def _classify(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def gpt2(
    batch_size: int,
    width: int = 256,
    length: int = 256,
    vocabulary: int = 2048,
    layers: int = 12,
    heads: int = 4,
) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "vocab_size": vocabulary,
        "n_positions": length,
    }
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(vocabulary, (batch_size, length))
    return Workload(model.train(), lambda m, x, y: m(input_ids=x, labels=y).loss, (tokens, tokens))


def llama(batch_size: int, width: int, length: int, vocabulary: int, layers: int = 12) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, vocab_size=vocabulary, num_attention_heads=4, use_cache=False)
    )
    tokens = torch.randint(vocabulary, (batch_size, length))
    return Workload(model.train(), lambda m, x, y: m(input_ids=x, labels=y).loss, (tokens, tokens))


def narrow_resnet(batch_size: int, width: int, pixels: int, blocks: int = 16) -> Workload:
    trunk = (torchvision.models.resnet.Bottleneck(4 * width, width) for _ in range(blocks))
    model = nn.Sequential(
        nn.Conv2d(3, 4 * width, 1), *trunk, nn.Flatten(), nn.Linear(4 * width * pixels**2, 10)
    )
    return Workload(
        model, _classify, (torch.randn(batch_size, 3, pixels, pixels), torch.randint(10, (batch_size,)))
    )


def workload(name: str, batch_size: int, pixels: int | None = None) -> Workload:
    torch.manual_seed(0)
    if name == "gpt2":
        return gpt2(batch_size)
    if name == "cells":
        model, usual = CellNetwork(), 32
    elif name == "vit":  # ViT-S/16
        model, usual = torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536), 224
        nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts at zero, and so would the gradients.
    elif name == "inception_v3":
        model, usual = torchvision.models.inception_v3(aux_logits=False, init_weights=False), 299
    else:
        model, usual = torchvision.models.get_model(name), 224
    if name.startswith(("vgg", "alexnet")):
        ends = [at + 1 for at, layer in enumerate(model.features) if isinstance(layer, nn.MaxPool2d)]
        model.features = nn.Sequential(
            *(Stage(*model.features[a:b]) for a, b in zip([0, *ends], ends, strict=False))
        )
    return Workload(
        model,
        _classify,
        (torch.randn(batch_size, 3, *[pixels or usual] * 2), torch.randint(10, (batch_size,))),
    )
