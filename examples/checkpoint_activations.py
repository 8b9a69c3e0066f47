"""Train in 40% of the activation memory, learn exactly the same, and use the plan again."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import perfkit


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = ([nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1)] for _ in range(8))
        self.net = nn.Sequential(*(layer for block in blocks for layer in block))

    def training_step(self, batch, batch_idx):
        features, targets = batch
        return nn.functional.mse_loss(self.net(features), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(*callbacks):
    torch.manual_seed(0)
    model, data = Regressor(), TensorDataset(torch.randn(4096, 32), torch.randn(4096, 32))
    options = {
        "max_epochs": 1,
        "devices": 1,
        "deterministic": True,
        "logger": False,
        "enable_checkpointing": False,
    }
    pl.Trainer(callbacks=list(callbacks), **options).fit(model, DataLoader(data, batch_size=1024))
    return model.state_dict()


checkpointing = perfkit.ActivationCheckpointing(budget=0.4, verify=True)
plain, planned = train(), train(checkpointing)
print(checkpointing.plan)

checkpointing.plan.save("plan.json")
again = train(perfkit.ActivationCheckpointing(plan="plan.json"))

assert all(torch.equal(plain[name], run[name]) for run in (planned, again) for name in plain)
print("All three runs learned the same bits.")
