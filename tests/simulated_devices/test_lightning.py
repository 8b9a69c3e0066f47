"""Lightning's callbacks and `torch.func` transforms, on a model over two devices."""

import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import BatchSizeFinder
from torch.utils.data import DataLoader

from perfkit import PlacementStrategy
from tests.support.strategies import Net, assert_has, fit, loader, trainer_for
from tests.trainer import callbacks, transforms


@pytest.fixture
def placed(devices, monkeypatch):
    kind = type(torch.ones(()).to(devices[0]))
    if kind is not torch.Tensor:  # torch formats only a plain tensor as a number.
        monkeypatch.setattr(
            kind, "__format__", lambda tensor, spec: format(tensor.cpu(), spec), raising=False
        )
    return lambda: PlacementStrategy({"": devices[0], "backbone.3": devices[1], "head": devices[1]})


@pytest.mark.parametrize("name", callbacks.CALLBACKS)
def test_a_callback_gives_the_plain_result(placed, name):
    found, held = callbacks.outcome(name, placed)
    assert all(tensor.is_cpu for tensor in found["checkpoint"].values())
    callbacks.assert_plain(name, (found, held))


def test_the_batch_size_finder_leaves_the_plain_result(placed):
    class Sized(Net):
        batch_size, validation_step = 2, LightningModule.validation_step

        def train_dataloader(self):
            return DataLoader(list(zip(*loader(self.trainer).dataset[0], strict=True)) * 4, self.batch_size)

    models = Sized(), Sized()
    for model, strategy in zip(models, (None, placed), strict=True):
        trainer_for(strategy, callbacks=[BatchSizeFinder(max_trials=2)], limit_val_batches=0).fit(model)
    assert models[1].batch_size == models[0].batch_size > 2 and models[1].held < 0.9
    assert_has(models[1].state_dict(), models[0].state_dict())


def test_pruning_masks_lie_beside_their_weights(placed):
    class Looking(Net):
        def on_train_epoch_end(self):
            self.homes = {(m.weight_mask.device, m.weight_orig.device) for m in (self.backbone[0], self.head)}

    model = fit(trainer_for(placed, callbacks=[callbacks.pruning()], max_epochs=2), Looking())
    assert len(model.homes) == 2 and all(mask == weight for mask, weight in model.homes)


@pytest.mark.parametrize("place", transforms.PLACES[:2])
@pytest.mark.parametrize("name", transforms.TRANSFORMS)
def test_a_transform_gives_the_plain_result(placed, devices, name, place):
    is_forward_mode = name in ("jvp", "jacfwd", "hessian", "linearize")
    copies_in_backward = place == "over a layer" and name in ("grad", "grad_and_value", "jacrev")
    if devices[0].startswith("sim") and (is_forward_mode or copies_in_backward):
        pytest.skip("simulated devices cannot run it, with or without perfkit")
    transforms.assert_plain(name, place, transforms.outcome(name, place, placed))
