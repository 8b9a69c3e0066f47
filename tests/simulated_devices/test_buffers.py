"""A callback's references to the model's tensors stay live when the model moves."""

import pytorch_lightning as pl
import torch

from perfkit import PlacementStrategy
from tests.support.placement import fit, make, residual_net


class Holding(pl.Callback):
    def on_train_start(self, trainer, model):
        self.held = [*model.parameters(), *model.buffers()]

    def on_train_end(self, trainer, model):
        live = [*model.parameters(), *model.buffers()]
        self.is_live = all(ours is theirs for ours, theirs in zip(self.held, live, strict=True))
        self.values = [tensor.detach().cpu() for tensor in self.held]


def test_the_search_moves_buffers_in_place(devices):
    plain, placed = Holding(), Holding()
    fit(model := make(residual_net), callbacks=[plain])
    fit(make(residual_net), PlacementStrategy(devices=devices[:2]), callbacks=[placed])
    assert placed.is_live and list(model.buffers())
    torch.testing.assert_close(placed.values, plain.values)
