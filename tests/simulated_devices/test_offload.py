"""`MemoryBudget` keeps the optimizer's state in host memory where the device has no room for it."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from perfkit import BudgetError, MemoryBudget, PlacementStrategy
from tests.support.placement import assert_same_training, fit, loader, make

WIDTH, LAYERS = 256, 24
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYERS


def wide_net():
    layers = (layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    return nn.Sequential(nn.Linear(8, WIDTH), *layers, nn.Linear(WIDTH, 4))


def train(device, *callbacks, **options):
    task = make(wide_net)
    fit(task, PlacementStrategy({"": device}), loader(3), callbacks=list(callbacks), **options)
    return task


def assert_offloaded(task, budget):
    assert "offload" in budget.plan.techniques and budget.plan.exactness == "bit-identical"
    assert {state["exp_avg"] for state in task.state_devices.values()} == {"cpu"}
    assert any(saving.technique == "offload" and saving.saved_bytes for saving in budget.plan.savings)


@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 0.1}], ids=["in_backward", "clipped"])
def test_offload_changes_no_bit(devices, options):
    plain = train(devices[0], **options)
    task = train(devices[0], budget := MemoryBudget("min", exact=True), **options)
    assert_offloaded(task, budget)
    assert budget.plan.peak_bytes < 0.75 * budget.plan.plain_peak_bytes
    assert_same_training(task, plain)


def test_a_model_trains_and_resumes_where_its_state_does_not_fit(devices, simulated, tmp_path):
    def saving(name):
        return ModelCheckpoint(tmp_path, name)

    plain = train("cpu", saving("plain"), enable_checkpointing=True)
    simulated.memory.reset(3 * WEIGHT_BYTES)
    limit = 2 * WEIGHT_BYTES
    with pytest.raises(torch.OutOfMemoryError):
        train(devices[1])
    task = train(devices[0], saving("offloaded"), budget := MemoryBudget(limit), enable_checkpointing=True)
    assert_offloaded(task, budget)
    assert_same_training(task, plain)
    ours, theirs = (
        torch.load(tmp_path / f"{name}.ckpt", weights_only=False) for name in ("offloaded", "plain")
    )
    torch.testing.assert_close(
        *(each["optimizer_states"][0]["state"] for each in (ours, theirs)), rtol=0, atol=0
    )

    resumed = train(devices[2], MemoryBudget(limit), ckpt_path=tmp_path / "offloaded.ckpt", max_epochs=2)
    assert_same_training(resumed, train("cpu", ckpt_path=tmp_path / "plain.ckpt", max_epochs=2))


def test_a_lack_of_host_memory_is_refused_by_name(devices, simulated, monkeypatch):
    monkeypatch.setattr("perfkit.memory.techniques.obstacles.free_bytes", lambda *_: WEIGHT_BYTES)
    with pytest.raises(BudgetError, match=r"offload.*the host has .* free"):
        train(devices[0], MemoryBudget(2 * WEIGHT_BYTES))
