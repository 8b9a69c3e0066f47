"""One model that every strategy can train to plain training's weights."""

import os

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from tests.pipeline.support import QUIET

ON_RANKS = {
    "pipeline": lambda: perfkit.PipelineStrategy(["backbone.3"], microbatches=1, timeout=60),
    "layer_parallel": lambda: perfkit.LayerParallelStrategy(
        {"backbone.0": "filter", "backbone.3": "channel", "head": "single"}
    ),
}
STEPS, BATCH = 4, 8


class Net(pl.LightningModule):
    """`held` is the least share of the weights that this process has held, or that one device has."""

    lr, held = 0.05, 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()
        self.backbone, self.head = nn.Sequential(*layers), nn.Linear(8, 3)
        self.example_input_array = torch.ones(2, 6, dtype=torch.float64)
        self.double()
        self.size = sum(weight.nbytes for weight in self.parameters())

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, x, y):
        return F.mse_loss(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("held_out", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def on_before_optimizer_step(self, *_):
        here = [weight for weight in self.parameters() if weight.device == self.head.bias.device]
        sizes = (w.untyped_storage().nbytes() if w.is_cpu else w.nbytes for w in here)
        self.held = min(self.held, sum(sizes) / self.size)

    def configure_optimizers(self):
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.SGD(trained, self.lr, momentum=0.9, weight_decay=0.01)


def rank():
    return int(os.environ.get("RANK", 0))


def loader(trainer, steps=STEPS):
    """Every batch is the same, so that a run resumed within an epoch sees what a straight one does."""
    source = torch.Generator().manual_seed(1)
    batch = [torch.randn(BATCH, width, generator=source, dtype=torch.float64) for width in (6, 3)]
    if isinstance(trainer.strategy, perfkit.LayerParallelStrategy):
        batch = [part.chunk(2)[rank()] for part in batch]
    return DataLoader([batch] * steps, batch_size=None)


def trainer_for(strategy=None, **options):
    """`strategy` is a key of ON_RANKS, a function that makes one, or None for plain training."""
    made = ON_RANKS.get(strategy, strategy)() if strategy else "auto"
    usual = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 3, "num_sanity_val_steps": 0}
    usual |= {"devices": 2 if strategy in ON_RANKS else 1, "use_distributed_sampler": False}
    return pl.Trainer(strategy=made, **QUIET | usual | options)


def fit(trainer, model=None, **options):
    model = model or Net()
    trainer.fit(model, loader(trainer), loader(trainer, 2), **options)
    return model


def weights_after(steps):
    """Plain training's, without batch norm's statistics, which a step that fails has already moved."""
    return dict(fit(trainer_for(max_steps=steps)).named_parameters())


def saved(path, key="state_dict"):
    return torch.load(path, weights_only=False)[key]


def assert_has(found, expected):
    for name, tensor in expected.items():
        torch.testing.assert_close(
            found[name], tensor, rtol=1e-8, atol=1e-10, msg=lambda text, n=name: f"{n}: {text}"
        )
