"""Find out where a step's time goes. Here a slow dataset is to blame."""

import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import perfkit


class SlowDataset(Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.randn(128), index % 10


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


profiler = perfkit.StepProfiler()
trainer = pl.Trainer(max_epochs=1, devices=1, callbacks=[profiler], logger=False, enable_checkpointing=False)
trainer.fit(Classifier(), DataLoader(SlowDataset(), batch_size=32))

print(profiler.report())
print(f"A step takes {profiler.summary['summary/step_ms']:.1f} ms.")
