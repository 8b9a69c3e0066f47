"""Trains on two CPU ranks, with each layer split its own way. `LayerParallelStrategy()` would search."""

import pytorch_lightning as pl
import torch
from torch import nn

import perfkit


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4))
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.classifier(self.features(images)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    samples = torch.utils.data.TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))
    # The last Linear is not named, so it takes its input as it lies: by channel.
    strategy = perfkit.LayerParallelStrategy({"classifier.1": "filter"}, start_method="fork")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(samples, 8))
    print(strategy.plan)
