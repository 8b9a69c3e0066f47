"""When one rank raises, the others stop and all have whole weights. Weights that are lost cannot be saved."""

import os
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import OnExceptionCheckpoint

import perfkit
from perfkit.distributed import control_group
from tests.pipeline.support import Launch, refusal
from tests.support.ranks import on_ranks
from tests.support.strategies import ON_RANKS, Net, assert_has, fit, rank, trainer_for

pytestmark = pytest.mark.slow
launch = Launch(2)
# Where it raises, once that many steps are done. The weights are then those after so many steps.
MOMENTS = {
    "on_train_epoch_start": 0,
    "on_train_batch_start": 1,
    "training_step": 2,
    "on_before_backward": 2,
    "on_before_optimizer_step": 2,
    "on_train_batch_end": 4,
    "validation_step": 4,
    "on_train_epoch_end": 4,
}


def raising(hook, steps, failing):
    model = Net()
    original = getattr(model, hook)

    def hooked(*args, **kwargs):
        if rank() == failing and model.global_step == steps:
            raise KeyError("one bad sample")
        if hook == "training_step" and not hasattr(model.trainer.strategy, "pipeline"):
            model.log("waits_in_the_worlds_group", 1.0, sync_dist=True, prog_bar=True)
            model.trainer.strategy.barrier()
        return original(*args, **kwargs)

    setattr(model, hook, hooked)
    return model


def one_raises(strategy, hook, failing):
    name = f"{strategy}-{hook}"
    model = raising(hook, MOMENTS[hook], failing)
    trainer = trainer_for(strategy, callbacks=[OnExceptionCheckpoint(".", name)], enable_checkpointing=True)
    with mock.patch.object(control_group, "_TOGETHER_S", 0.1), pytest.raises(Exception) as caught:
        fit(trainer, model)
    trainer.save_checkpoint(f"{name}-later.ckpt")
    files = [torch.load(f"{name}{end}.ckpt", weights_only=False) for end in ("", "-later")]
    return repr(caught.value), model.state_dict(), files, model.held


CASES = [(strategy, hook, at % 2) for strategy in ON_RANKS for at, hook in enumerate(MOMENTS)]
for case in CASES:
    launch.add(case, one_raises, *case)


@pytest.mark.parametrize(("strategy", "hook", "failing"), CASES)
def test_every_rank_and_every_checkpoint_has_the_last_whole_step(strategy, hook, failing):
    plain = trainer_for(max_steps=MOMENTS[hook])
    weights = dict(fit(plain).named_parameters())
    outcomes = launch[strategy, hook, failing]
    for error, found, files, _ in outcomes:
        assert "one bad sample" in error
        assert_has(found, weights)
        for file in files:
            assert_has(file["state_dict"], weights)
            for key, state in plain.optimizers[0].state_dict()["state"].items():
                assert_has(file["optimizer_states"][0]["state"][key], state)
    assert outcomes[failing][0].startswith("KeyError")
    assert MOMENTS[hook] < 2 or min(held for *_, held in outcomes) < 0.9


class Dies(Net):
    def on_train_start(self):
        Path("good.ckpt").write_text("good")

    def on_train_batch_start(self, *_):
        if self.global_step == 2 and rank() == 1:
            os._exit(0)


def left_alone(strategy):
    """Rank 1 is a child of its process, so that there is one left to answer."""
    if rank() == 1 and (child := os.fork()):
        return os.waitpid(child, 0)
    model = Dies()
    trainer = trainer_for(strategy, callbacks=[OnExceptionCheckpoint(".", "good")], enable_checkpointing=True)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises((RuntimeError, perfkit.PerfkitError)) as caught,
    ):
        fit(trainer, model)
    assert "cannot be saved" not in str(caught.value)
    ways = [lambda: trainer.save_checkpoint("good.ckpt"), lambda: torch.save(model.state_dict(), "good.ckpt")]
    messages = [refusal(way) for way in (*ways, model.backbone.state_dict)]
    if strategy == "layer_parallel":
        model.load_state_dict(Net().state_dict())
        assert_has(pickle.loads(pickle.dumps(model)).state_dict(), Net().state_dict())
    return messages, Path("good.ckpt").read_text()


@pytest.mark.parametrize("strategy", ON_RANKS)
def test_a_dead_ranks_weights_cannot_be_saved_over_a_good_file(strategy):
    (messages, content), _ = on_ranks(2, left_alone, strategy)
    assert content == "good" and all("cannot be saved" in message for message in messages)
