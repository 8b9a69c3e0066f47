"""Starts a 2-rank pipeline from a lopsided split, and lets the tuner find a better one while it trains."""

import pytorch_lightning as pl
import torch
from torch import nn

import perfkit

WIDTH = 256


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def training_step(self, batch, batch_idx):
        features, targets = batch
        for layer in self.layers:
            features = features + layer(features).tanh()
        return nn.functional.mse_loss(features, targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_end(self):
        self.print(self.trainer.strategy.plan)


if __name__ == "__main__":
    torch.set_num_threads(1)
    inputs = torch.randn(16 * 256, WIDTH)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.flip(1)), 256)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        # Forked ranks start soonest. On GPUs, leave start_method out.
        strategy=perfkit.PipelineStrategy(["layers.7"], start_method="fork"),
        callbacks=[perfkit.PlacementTuner(trials=2, steps_per_trial=2)],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Regressor(), data)
