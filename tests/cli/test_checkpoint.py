"""Which callback `perfkit checkpoint --max-memory` plans with, and which takes the file that it saves."""

import pytest

import perfkit
from perfkit.cli.commands.checkpoint import checkpoint
from tests.support.whole_peak import Activations, Words, batches_of, fit


def words():
    return Words(), Words.batch()


def activations():
    return Activations(), Activations.batch()


@pytest.fixture(autouse=True)
def without_a_store(monkeypatch):
    monkeypatch.setattr("perfkit.trainer.logger.mlflow_logger", lambda *_, **__: False)


def test_max_memory_uses_every_technique_and_memory_budget_takes_the_plan(capsys):
    checkpoint(f"{__name__}:words", max_memory="5.5MiB", memory_plan="plan.json")
    printed = capsys.readouterr().out
    assert "tiled_loss: saves" in printed and "Largest gradient difference" in printed
    assert max(fit(Words, batches_of(Words), perfkit.MemoryBudget(plan="plan.json")).peaks[2:]) <= 5.5 * 2**20


def test_output_still_saves_a_plan_for_activation_checkpointing(capsys):
    checkpoint(f"{__name__}:activations", max_memory="4MiB", output="plan.json")
    assert "--memory-plan" in capsys.readouterr().out
    assert perfkit.ActivationCheckpointing(plan="plan.json").plan.recompute


@pytest.mark.parametrize(
    "options",
    [
        {"budget": "0.5", "memory_plan": "a.json"},
        {"output": "a.json", "memory_plan": "b.json"},
        {"output": "a.json", "max_memory": "min"},
    ],
)
def test_options_of_both_kinds_are_refused(options):
    with pytest.raises(perfkit.PerfkitError, match="plan recompute alone"):
        checkpoint("resnet18", **options)
