"""Small models, their batches, and a fit that returns the trained weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from perfkit.cli.demo_task.resnet import ResNet
from perfkit.trainer.model_argument import without_lightnings_advice

CLASSES = 10
Batch = tuple[Tensor, Tensor]
Weights = dict[str, Tensor]


class Task(pl.LightningModule):
    """A classifier for the checks to train. `new_batch` makes a random batch of a given size."""

    def __init__(self, net: nn.Module, new_batch: Callable[[int], Batch]) -> None:
        super().__init__()
        self.net, self.new_batch = net, new_batch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, targets = batch
        return nn.functional.cross_entropy(self.net(inputs).flatten(0, -2), targets.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


class Transformer(nn.Module):
    """An encoder whose head is tied to its embedding."""

    def __init__(self, vocabulary: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        heads = max(2, width // 64)
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout, **options) for _ in range(layers)
        )
        self.blocks = nn.Sequential(*blocks)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


class _NoisyLstm(nn.Module):
    """An LSTM with cuDNN's own dropout, followed by layers that draw from the device's generator."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.3, batch_first=True)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(24))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, steps: Tensor) -> Tensor:
        hidden = self.lstm(steps)[0]
        for layer in self.layers:
            hidden = hidden + 0.1 * torch.randn_like(hidden) * nn.functional.gelu(layer(hidden))
        return self.head(hidden)


def _images(size: int) -> Batch:
    return torch.randn(size, 3, 32, 32), torch.randint(CLASSES, (size,))


def resnet() -> Task:
    return Task(ResNet(CLASSES, depths=(3, 3, 3), width=8), _images)


def convnet() -> Task:
    """Returns a convnet without dropout or batch statistics, so that any device or split trains it alike."""
    features = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(8, 16, 3, 2, 1),
        nn.GELU(),
        nn.AvgPool2d(4),
    ]
    head = [nn.Flatten(), nn.Linear(256, 64), nn.GELU(), nn.Linear(64, CLASSES)]
    return Task(nn.Sequential(*features, *head), _images)


def transformer(dropout: float = 0.1, layers: int = 4) -> Task:
    def tokens(size: int) -> Batch:
        return torch.randint(64, (size, 64)), torch.randint(64, (size, 64))

    return Task(Transformer(vocabulary=64, width=64, layers=layers, dropout=dropout), tokens)


def lstm() -> Task:
    def steps(size: int) -> Batch:
        return torch.randn(4 * size, 32, 64), torch.randint(CLASSES, (4 * size, 32))

    return Task(_NoisyLstm(64), steps)


def fit(make: Callable[[], Task], steps: int = 6, data_seed: int = 0, **options: Any) -> Weights:
    """Trains a new model from a fixed seed, and returns its weights. `options` go to the Trainer."""
    torch.manual_seed(0)
    task = make()
    torch.manual_seed(1 + data_seed)
    size = 8 if options["accelerator"] == "cpu" else 128  # A GPU's workspaces would outweigh a small batch.
    batches: Any = [task.new_batch(size) for _ in range(steps)]
    quiet: dict[str, Any] = {
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    defaults: dict[str, Any] = {
        "logger": False,
        "deterministic": True,
        "devices": 1,
        "use_distributed_sampler": False,
    }
    with without_lightnings_advice():
        trainer = pl.Trainer(max_epochs=1, **quiet | defaults | options)
        trainer.fit(task, DataLoader(batches, batch_size=None))
    return {name: tensor.cpu() for name, tensor in task.state_dict().items()}
