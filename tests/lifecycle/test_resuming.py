"""A resumed fit keeps its plan for as long as that plan is right."""

import json
from types import SimpleNamespace

import pytest
import torch

from perfkit import ActivationCheckpointing, ParallelPlan, PlacementTuner, load_plan
from perfkit.errors import PerfkitWarning
from perfkit.formats.sizes import MIB
from perfkit.layer_parallel.strategy import CHECKPOINT_KEY
from perfkit.memory import budget, controller
from perfkit.pipeline.checkpoints import split_in
from perfkit.placement.saved_placement import plan_in
from tests.support.budgets import Task, rows, train
from tests.support.readers import SAMPLES

KEY = "ActivationCheckpointing"


def resumed(callback, change=None):
    if change:
        checkpoint = torch.load("last.ckpt")
        change(checkpoint)
        torch.save(checkpoint, "last.ckpt")
    return train(Task, rows(3), callback, ckpt_path="last.ckpt", max_epochs=2)


@pytest.mark.slow
def test_the_default_budget_plans_again_only_if_the_memory_there_is_calls_for_it(monkeypatch):
    def with_room(mib):
        monkeypatch.setattr(budget, "free_bytes", lambda device, processes: mib * MIB)
        monkeypatch.setattr(budget, "usable_bytes", lambda device, free: free)
        return ActivationCheckpointing()

    first = train(Task, rows(3), with_room(3))
    first.trainer.save_checkpoint("last.ckpt")
    plan = first.callback.plan
    assert plan.recompute and not resumed(with_room(100)).callback.plan.recompute
    assert max(resumed(with_room(2.2)).activations) <= 2.2 * MIB < plan.activation_bytes
    monkeypatch.setattr(controller, "Planner", None)
    again = resumed(with_room(3))
    assert again.callback.plan == plan and max(again.activations) <= 3 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(("field", "message"), [({"version": 2}, "newer"), ({"plan": "{"}, "not valid JSON")])
def test_a_state_that_cannot_be_read_costs_a_warning_and_a_new_plan(field, message):
    train(Task, rows(3), ActivationCheckpointing(0.5)).trainer.save_checkpoint("last.ckpt")
    with pytest.warns(PerfkitWarning, match=f"plans again.*{message}"):
        run = resumed(ActivationCheckpointing(0.5), lambda saved: saved["callbacks"][KEY].update(field))
    assert 0 < run.callback.plan.share <= 0.5


def test_the_sample_checkpoint_state_opens():
    state = json.loads((SAMPLES / "checkpoint-state-v1.json").read_bytes())
    checkpointing, tuner = ActivationCheckpointing("50%"), PlacementTuner()
    for callback in (checkpointing, tuner):
        callback.load_state_dict(state["callbacks"][callback.state_key])
    assert checkpointing._results.resumed == load_plan(SAMPLES / "checkpoint-plan-v1.json")
    assert tuner.plan.devices == ["cuda:0", "cuda:1"]
    trainer = SimpleNamespace(lightning_module=Task(), precision="32-true", callbacks=[])
    assert plan_in(state, trainer, [torch.device("cpu")]).predicted_ms == 1.5
    assert split_in(state).split == ("blocks.2",)
    parallel = ParallelPlan.from_data(json.loads(state[CHECKPOINT_KEY]), "sample")
    assert parallel == load_plan(SAMPLES / "parallel-plan-v1.json")
