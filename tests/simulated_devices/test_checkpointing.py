"""PlacementStrategy together with ActivationCheckpointing and MemoryBudget."""

import pytest
import torch

from perfkit import ActivationCheckpointing, MemoryBudget, PlacementStrategy
from perfkit.measure.memory import MemoryMeter
from perfkit.memory.techniques.tiled_loss import projections
from tests.simulated_devices.backend import SimTensor
from tests.support.placement import Task, assert_same_training, fit, loader, make, residual_net, scatter


class Metered(Task):
    """Measures the last step, when planning is over."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.meter = MemoryMeter(self, self.trainer.optimizers, batch)
            assert self.meter.start()

    def on_after_backward(self):
        if meter := vars(self).pop("meter", None):
            self.activation_bytes = sum(meter.stop().activation_bytes.values())


@pytest.mark.parametrize("scattered", [False, True], ids=["halves", "scattered"])
def test_results_stay_exact_and_memory_falls(devices, scattered):
    plain, placed, both = (make(lambda: residual_net(32, 6), Metered) for _ in range(3))
    mapping = {"": devices[0]} | {f"net.{at}": devices[1] for at in range(4, 8)}
    mapping |= {name: at for name, at in scatter(plain, devices).items() if scattered and "net.2" in name}
    data, callback = loader(5, (512, 8)), ActivationCheckpointing(budget=0.6)
    fit(plain, data=data)
    random_state = torch.get_rng_state()
    fit(placed, PlacementStrategy(mapping), data)
    fit(both, PlacementStrategy(mapping), data, callbacks=[callback])

    assert_same_training(both, plain)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert callback.plan.recompute and len(set(both.weight_devices.values())) > 1
    assert both.activation_bytes < 0.7 * placed.activation_bytes


class Classifies(Metered):
    def training_step(self, batch, batch_idx):
        x = batch[0]
        return torch.nn.functional.cross_entropy(self.net(x), x.argmax(-1))

    def on_after_backward(self):
        pass

    def on_train_batch_end(self, *_):
        if meter := vars(self).pop("meter", None):
            self.peak_bytes = sum(meter.stop().peak_bytes.values())


@pytest.mark.parametrize("exact", [True, False])
def test_memory_budget_tiles_the_loss_on_another_device(devices, device_kind, exact, monkeypatch):
    monkeypatch.setattr(projections, "PLAIN_TYPES", (*projections.PLAIN_TYPES, SimTensor))

    def net():
        return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1000))

    placed, both = (make(net, Classifies) for _ in range(2))
    mapping, data = {"": devices[0], "net.2": devices[1]}, loader(5, (512, 8))
    fit(placed, PlacementStrategy(mapping), data)
    fit(both, PlacementStrategy(mapping), data, callbacks=[budget := MemoryBudget("min", exact=exact)])
    torch.testing.assert_close(both.losses, placed.losses, rtol=0 if exact else 1e-5, atol=0)
    if exact:
        assert_same_training(both, placed)
    if device_kind == "minimal":  # Its tensors are a subclass that perfkit does not know.
        assert "tiled_loss" not in budget.plan.techniques
    else:
        assert budget.plan.mix.tiled_loss.fused != exact and both.peak_bytes < 0.6 * placed.peak_bytes
