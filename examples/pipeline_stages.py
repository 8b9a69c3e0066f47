"""Trains one model in two stages, each in a process of its own, cut where the measured times balance."""

import pytorch_lightning as pl
import torch
from torch import nn

import perfkit


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(6))
        self.head = nn.Linear(32, 1)

    def training_step(self, batch, batch_idx):
        features, targets = batch
        for block in self.blocks:
            features = features + block(features)
        loss = nn.functional.mse_loss(self.head(features), targets)
        self.log("loss", loss)  # The whole batch's.
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    inputs = torch.randn(256, 32)
    samples = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    strategy = perfkit.PipelineStrategy()
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(samples, 32))
    trainer.print(strategy.plan)
