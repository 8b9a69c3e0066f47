"""Train a language model in a fraction of its whole peak, see how, and use the plan again."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit

WORDS = 2000


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(3))
        self.net = nn.Sequential(nn.Embedding(WORDS, 32), *blocks, nn.Linear(32, WORDS))

    def training_step(self, words, batch_idx):
        return nn.functional.cross_entropy(self.net(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(*callbacks):
    torch.manual_seed(0)
    model, text, profiler = LanguageModel(), torch.randint(WORDS, (32, 129)), perfkit.StepProfiler()
    options = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    pl.Trainer(callbacks=[profiler, *callbacks], **options).fit(model, DataLoader(text, batch_size=8))
    return model.state_dict(), profiler.summary["summary/peak_mib"]


budget = perfkit.MemoryBudget("14MiB", exact=True)
(plain, plain_mib), (planned, planned_mib) = train(), train(budget)
print(budget.plan)

budget.plan.save("plan.json")
again, _ = train(perfkit.MemoryBudget(plan="plan.json"))

assert all(torch.equal(plain[name], run[name]) for run in (planned, again) for name in plain)
print(f"All three runs learned the same bits. The peak fell from {plain_mib:.1f} to {planned_mib:.1f} MiB.")
