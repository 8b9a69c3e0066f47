"""The time and memory of one layer, with and without backward."""

import torch
from torch import nn

import perfkit

layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True)
batch = torch.randn(8, 32, 64)

training = perfkit.benchmark(layer, batch)
inference = perfkit.benchmark(layer.eval(), batch, forward_only=True)

print(training, inference, sep="\n\n")
print(
    f"\nTraining takes {training.wall.median_ms / inference.wall.median_ms:.1f} times as long as inference."
)
