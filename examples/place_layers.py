"""Trains one model over the devices at hand: first as a search places it, then by a mapping of your own."""

import pytorch_lightning as pl
import torch
from torch import nn

import perfkit


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
        self.head = nn.Linear(16, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        features = inputs + self.body(inputs)  # Operands on different devices are brought together.
        return nn.functional.mse_loss(self.head(features), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


inputs = torch.randn(256, 16)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), 32)
devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]

for placement in ("auto", {"": devices[0], "head": devices[-1]}):
    strategy = perfkit.PlacementStrategy(placement)
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Regressor(), data)
    print(strategy.plan)
