"""Small models, and one way to train them, for the placement tests."""

import random

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

ON_CUDA = False  # The `devices` fixture of tests/simulated_devices sets it.
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Task(pl.LightningModule):
    """Notes where each layer's output, and each weight's optimizer state, was while it trained."""

    def __init__(self, net, optimizer=torch.optim.Adam):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer
        self.losses, self.weight_devices, self.state_devices, self.output_devices = [], {}, {}, {}

    def forward(self, inputs):
        output = self.net(inputs)
        return getattr(output, "logits", output)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        # Adam would blow up the rounding errors between a GPU and the CPU.
        return self.make_optimizer(self.parameters(), lr=1e-5 if ON_CUDA else 0.01)

    def on_train_batch_end(self, *_):
        state = self.trainer.optimizers[0].state
        for name, weight in self.named_parameters():
            self.weight_devices[name] = str(weight.device)
            tensors = {key: value for key, value in state.get(weight, {}).items() if torch.is_tensor(value)}
            self.state_devices[name] = {key: str(value.device) for key, value in tensors.items()}

    def watch_outputs(self):
        def note(name):
            return lambda module, args, output: self.output_devices.update({name: str(output.device)})

        for name, module in self.named_modules():
            if not list(module.children()):
                module.register_forward_hook(note(name))
        return self


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.relu, self.second = nn.ReLU(inplace=True), nn.Linear(width, width)
        self.dropout = nn.Dropout(0.0 if ON_CUDA else 0.2)  # Each GPU has a generator of its own.

    def forward(self, x):
        return x + self.dropout(self.second(self.relu(self.norm(self.first(x)))))


def residual_net(width=8, blocks=3):
    return nn.Sequential(nn.Linear(8, width), *(Block(width) for _ in range(blocks)), nn.Linear(width, 4))


def make(build=residual_net, task=Task, **options):
    torch.manual_seed(0)
    return task(build(), **options)


def loader(count=4, shape=(6, 8), tokens=None):
    generator = torch.Generator().manual_seed(1)

    def batch():
        if tokens:
            ids = torch.randint(tokens, shape, generator=generator)
            return ids, ids.roll(1, 1)
        return torch.randn(shape, generator=generator), torch.randint(4, shape[:1], generator=generator)

    return torch.utils.data.DataLoader([batch() for _ in range(count)], batch_size=None)


def trainer_for(strategy=None, **options):
    placed = {"strategy": strategy} if strategy else {"accelerator": "cpu", "devices": 1}
    return pl.Trainer(**{**QUIET, "max_epochs": 1, **placed, **options})


def fit(model, strategy=None, data=None, validation=None, ckpt_path=None, **options):
    trainer = trainer_for(strategy, **options)
    torch.manual_seed(2)
    trainer.fit(model, data or loader(), validation, ckpt_path=ckpt_path)
    return trainer


def scatter(model, devices, seed=0):
    """Every module on a device of its own, at random."""
    chooser = random.Random(seed)
    return {name: chooser.choice(devices) for name, _ in model.named_modules()}


def assert_same(found, expected):
    tolerance = 1e-3 if ON_CUDA else 0.0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_same_training(placed, plain):
    assert_same(placed.losses, plain.losses)
    assert list(placed.state_dict()) == list(plain.state_dict())
    assert_same(placed.state_dict(), plain.state_dict())
