"""The demo's task: to classify images of noisy stripes by their direction and colour."""

from __future__ import annotations

import math

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from perfkit.cli.demo_task.resnet import ResNet

DIRECTIONS, COLOURS = 3, 3
PIXELS = 32
BATCH_SIZE = 16


def striped_images(batches: int) -> DataLoader[tuple[Tensor, ...]]:
    """Returns a loader of generated images and their labels, which are the same at every call."""
    generator = torch.Generator().manual_seed(0)
    count = batches * BATCH_SIZE
    labels = torch.randint(DIRECTIONS * COLOURS, (count,), generator=generator)
    angle = (labels % DIRECTIONS * math.pi / DIRECTIONS).view(-1, 1, 1)
    phase = 2 * math.pi * torch.rand(count, 1, 1, generator=generator)
    along = torch.arange(PIXELS)
    stripes = torch.sin(along.view(-1, 1) * angle.sin() + along * angle.cos() + phase)
    images = 0.5 * torch.randn(count, COLOURS, PIXELS, PIXELS, generator=generator)
    images[torch.arange(count), labels // DIRECTIONS] += 1 + stripes
    return DataLoader(TensorDataset(images, labels), batch_size=BATCH_SIZE)


class StripeClassifier(pl.LightningModule):
    """The model that the demo trains: a ResNet on the striped images."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNet(DIRECTIONS * COLOURS)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.resnet(images), labels)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.0005)
