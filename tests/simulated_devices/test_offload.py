"""`MemoryBudget` keeps optimizer state and activations in host memory where the device has no room."""

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from perfkit import (
    ActivationCheckpointing,
    BudgetError,
    MemoryBudget,
    PerfkitError,
    PerfkitWarning,
    PlacementStrategy,
)
from tests.support.pictures import assert_draws_what_it_saves
from tests.support.placement import assert_same_training, fit, loader, make, residual_net

WIDTH, LAYERS = 256, 16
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
    assert_draws_what_it_saves(budget.plan, "offload")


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
    task = train(devices[0], saving("offloaded"), budget := MemoryBudget(), enable_checkpointing=True)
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
    monkeypatch.setattr("perfkit.memory.techniques.offload.free_bytes", lambda *_: WEIGHT_BYTES)
    with pytest.raises(BudgetError, match=r"offload.*the host has .* free"):
        train(devices[0], MemoryBudget(2 * WEIGHT_BYTES))


def train_on_many_rows(device, *callbacks):
    """The activations are nearly all of its peak."""
    task = make(lambda: residual_net(32, 9))
    fit(task, PlacementStrategy({"": device}), loader(3, (2048, 8)), callbacks=list(callbacks))
    return task


def test_offloaded_activations_change_no_bit(devices):
    plain = train_on_many_rows(devices[0])
    assert_same_training(train_on_many_rows(devices[0], budget := MemoryBudget("min", exact=True)), plain)
    plan = budget.plan
    assert (
        "offload" in plan.techniques
        and plan.checkpointing.offloaded
        and "offloads" in str(plan.checkpointing)
    )
    assert any(each.technique == "offload" and each.saved_bytes > 0 < each.added_ms for each in plan.savings)
    assert_draws_what_it_saves(plan, "offload")
    assert any("offload" in point.techniques for point in plan.curve)

    assert_same_training(train_on_many_rows(devices[0], MemoryBudget(plan=plan)), plain)
    on_the_host = plan.model_copy(update={"mix": plan.mix.model_copy(update={"offload": False})})
    with pytest.raises(PerfkitError, match="offloads activations, but the weights are in host memory"):
        train_on_many_rows("cpu", MemoryBudget(plan=on_the_host))


def test_a_step_fits_where_recompute_alone_does_not(devices, simulated, monkeypatch):
    train_on_many_rows(devices[0], recompute := ActivationCheckpointing("min"))
    limit = int(0.96 * recompute.plan.activation_bytes)
    simulated.memory.reset(limit)
    simulated.copies.clear()
    task = train_on_many_rows(devices[1], budget := MemoryBudget(limit))
    assert_same_training(task, train_on_many_rows("cpu"))
    sent = sum(size for source, target, size in simulated.copies if (source, target) == (devices[1], "cpu"))
    assert sent >= 3 * budget.plan.checkpointing.offloaded_bytes > 0

    monkeypatch.setattr("perfkit.memory.techniques.offload.free_bytes", lambda *_: 200_000)
    with pytest.raises(BudgetError, match="offload of activations could lower it, but the host has room for"):
        train_on_many_rows(devices[2], MemoryBudget(limit))


def test_a_batch_runs_again_when_the_device_fills_up(devices, simulated):
    def crowd(trainer, module, batch, batch_idx):
        if batch_idx == 2:
            simulated.memory.capacity[0] = simulated.memory.used[0] + 2_000_000

    with pytest.warns(PerfkitWarning, match="runs again"):
        task = train_on_many_rows(devices[0], LambdaCallback(on_train_batch_start=crowd), MemoryBudget())
    assert_same_training(task, train_on_many_rows("cpu"))
