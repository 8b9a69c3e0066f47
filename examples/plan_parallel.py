"""Plans a network with a large classifier for four devices joined by 10 Gbit/s Ethernet."""

import subprocess
import sys
from pathlib import Path

Path("my_model.py").write_text("""
import torch
from pytorch_lightning import LightningModule
from torch import nn


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4))
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.classifier(self.features(images)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def make():
    return Classifier(), (torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))
""")
command = "parallelize my_model:make --devices 4 --bandwidth 10Gbit/s --latency 50us --output plan.json"
subprocess.run([sys.executable, "-m", "perfkit", *command.split()], check=True)
